site_name: lowcast
site_description: Fast, exact low-precision tensor operators, and a checkpoint converter
site_dir: build/site
# So that the site can be read from its files, with no server.
use_directory_urls: false

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Web fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.tabs]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # The source is read, not imported, so the site needs no build of lowcast and no torch.
          paths: [python]
          options:
            allow_inspection: false
            # One entry of a docstring may describe several arguments.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: public
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - Installation: guides/installation.md
      - Tutorial: guides/tutorial.md
      - Comparing formats: guides/compare.md
      - Quantizing a checkpoint: guides/checkpoints.md
      - Choosing a scheme: guides/choose-a-scheme.md
      - Quantizing with data: guides/quantize-with-data.md
      - Measuring a quantized model: guides/evaluate.md
      - Converting on a cluster: guides/cluster.md
      - Running a quantized model: guides/run.md
      - Loaders: guides/loaders.md
      - Calibrating a checkpoint: guides/calibrate.md
      - Quantizing a model in memory: guides/int8-models.md
      - PyTorch operators: guides/pytorch.md
      - C++: guides/cpp.md
      - CUDA: guides/cuda.md
      - Ascend scripts: guides/ascend.md
      - ONNX: guides/onnx.md
  - Reference:
      - Glossary: reference/glossary.md
      - Command line: reference/command-line.md
      - A checkpoint's files: reference/checkpoint-files.md
      - Quantized sources: reference/quantized-sources.md
      - Arrays, errors and threads: reference/arrays.md
      - Number formats: reference/formats.md
      - Quantized tensors: reference/quantized-tensor.md
      - dynamic_quant: reference/dynamic-quant.md
      - quant_max: reference/quant-max.md
      - block_quant and mx_quant: reference/block-quant.md
      - nvfp4_quant: reference/nvfp4-quant.md
      - gptq_quant: reference/gptq-quant.md
      - pack and linear: reference/linear.md
      - rms_norm and swiglu: reference/fused.md
      - Scaled casts: reference/scale-cast.md
      - ifmr: reference/ifmr.md
      - Calibrator: reference/calibrator.md
      - adaptive_avg_pool2d: reference/adaptive-avg-pool2d.md
      - The torch_npu calls: reference/torch-npu-calls.md
      - The torch_npu products: reference/torch-npu-products.md
      - The torch_npu calls of a model: reference/torch-npu-models.md
      - File formats: reference/file-format.md
      - Quality: reference/quality.md
      - Operator speed: reference/performance.md
      - Product speed: reference/product-speed.md
      - Conversion speed: reference/conversion-speed.md
      - Speed on a cluster: reference/cluster-speed.md
  - Python API:
      - lowcast: reference/api/lowcast.md
      - lowcast.torch: reference/api/torch.md
      - lowcast.checkpoint: reference/api/checkpoint.md
      - lowcast.onnx: reference/api/onnx.md
      - lowcast.npu: reference/api/npu.md
  - Internals:
      - Architecture: internals/architecture.md
      - Inside the core: internals/core.md
      - Inside the products: internals/products.md
      - Running a model by blocks: internals/blocks.md
      - Fitting weights to data: internals/fitting.md
      - Running on a cluster: internals/cluster.md
      - Extending lowcast: internals/extending.md
