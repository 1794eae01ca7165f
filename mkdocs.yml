site_name: prims
site_description: Deep-learning primitives for CUDA and ROCm, with oneDNN-style dispatch
site_dir: build/manual
use_directory_urls: false # so that the built pages open from disk
docs_dir: build/pages # which docs/build.py writes

theme:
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
      - guide/concepts.md
      - guide/memory.md
      - guide/dispatch.md
      - guide/attributes.md
      - guide/quantization.md
      - guide/graphs.md
      - guide/compile.md
      - guide/torch.md
      - guide/signals.md
      - guide/examples.md
  - Kinds:
      - kinds.md
      - kinds/batch_normalization.md
      - kinds/binary.md
      - kinds/concat.md
      - kinds/convolution.md
      - kinds/cross_entropy.md
      - kinds/deconvolution.md
      - kinds/eltwise.md
      - kinds/filter.md
      - kinds/gated_mlp.md
      - kinds/gather.md
      - kinds/gemm.md
      - kinds/group_normalization.md
      - kinds/grouped_matmul.md
      - kinds/inner_product.md
      - kinds/layer_normalization.md
      - kinds/lrn.md
      - kinds/matmul.md
      - kinds/moe.md
      - kinds/pointwise_depthwise.md
      - kinds/sparse_matmul.md
      - kinds/pad.md
      - kinds/pooling.md
      - kinds/prelu.md
      - kinds/reduction.md
      - kinds/reorder.md
      - kinds/resampling.md
      - kinds/rnn.md
      - kinds/rope.md
      - kinds/sample.md
      - kinds/scatter.md
      - kinds/sdpa.md
      - kinds/shuffle.md
      - kinds/softmax.md
      - kinds/sum.md
      - kinds/top_k.md
      - kinds/zero_pad.md
  - Tools:
      - tools/command.md
      - tools/tuning.md
      - tools/new_gpu.md
      - tools/checkpoints.md
      - tools/files.md
      - oneDNN's inputs: tools/benchdnn.md
      - tools/pasted_lines.md
      - tools/input_limits.md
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
      - changelog.md
  - Extending:
      - plugins.md
      - checking.md
  - Internals:
      - internals/architecture.md
      - internals/glossary.md
      - internals/planning.md
      - internals/graphs.md
      - internals/torch.md
      - internals/gemm.md
      - internals/quantized.md
      - internals/grouped.md
      - internals/decode.md
      - internals/conv.md
      - internals/filter.md
      - internals/attention.md
      - internals/rnn.md
      - internals/reduce.md
      - internals/elementwise.md
      - internals/fused.md
      - internals/composite.md
      - internals/indexing.md
      - internals/logits.md
      - internals/stencil.md
      - internals/emulator.md
