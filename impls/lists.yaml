# The order in which implementations are offered a problem; the first to accept runs it.
# "family:what" lives in the module prims.impls.family.what. A kind has one list, or one for each pass.
# Every list ends in the GPU's catch-all, then the CPU's reference.

convolution: ["reference:conv"]
matmul: ["generic:matmul", "reference:matmul"]
