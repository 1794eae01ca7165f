site_name: prims
site_description: Deep-learning primitives for CUDA and ROCm, with oneDNN-style dispatch
site_dir: build/manual
use_directory_urls: false # so that the built pages open from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false # the pages load nothing from the network
  features: [content.code.copy, navigation.footer]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - install.md
  - Guide:
      - concepts.md
      - memory.md
      - dispatch.md
      - attributes.md
      - quantization.md
      - torch.md
      - examples.md
  - Kinds:
      - kinds.md
      - kinds/batch_normalization.md
      - kinds/binary.md
      - kinds/concat.md
      - kinds/convolution.md
      - kinds/deconvolution.md
      - kinds/eltwise.md
      - kinds/gated_mlp.md
      - kinds/gemm.md
      - kinds/group_normalization.md
      - kinds/inner_product.md
      - kinds/layer_normalization.md
      - kinds/lrn.md
      - kinds/matmul.md
      - kinds/pooling.md
      - kinds/prelu.md
      - kinds/reduction.md
      - kinds/reorder.md
      - kinds/resampling.md
      - kinds/rnn.md
      - kinds/sdpa.md
      - kinds/shuffle.md
      - kinds/softmax.md
      - kinds/sum.md
      - kinds/zero_pad.md
  - Tools:
      - command.md
      - tuning.md
      - files.md
      - oneDNN's inputs: benchdnn.md
  - Coming from:
      - oneDNN: from/onednn.md
      - cuDNN: from/cudnn.md
      - cupy.cudnn: from/cupy_cudnn.md
      - Composable Kernel: from/composable_kernel.md
  - What to expect:
      - performance.md
      - What was verified: verified.md
      - limits.md
      - compatibility.md
  - Extending:
      - architecture.md
      - plugins.md
      - checking.md
      - emulator.md
  - Kernels:
      - The hopper family: hopper.md
      - The mma family: mma.md
      - convolution.md
      - convolution_kernels.md
      - lines.md
      - windows.md
      - streaming.md
