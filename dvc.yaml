# scripts/update_dvc_deps.py generates the pipeline/ entries of each stage from its imports.
stages:
  fetch:
    desc: Download or list the source files, and verify them.
    cmd: python -m pipeline.stages fetch
    params:
      - data.source
    deps:
      - ${data.source}
      - pipeline/__init__.py
      - pipeline/config/descriptor.py
      - pipeline/config/params.py
      - pipeline/config/project_root.py
      - pipeline/config/validation.py
      - pipeline/data/directory/duplicates.py
      - pipeline/data/directory/listing.py
      - pipeline/data/directory/scan.py
      - pipeline/data/download.py
      - pipeline/data/manifest.py
      - pipeline/images/conversion.py
      - pipeline/images/decode.py
      - pipeline/images/discovery.py
      - pipeline/images/memory_limit.py
      - pipeline/images/spec.py
      - pipeline/project/data_backup.py
      - pipeline/project/paths.py
      - pipeline/project/symlinks.py
      - pipeline/stages/__main__.py
      - pipeline/stages/fetch.py
      - pipeline/utils/cpu.py
      - pipeline/utils/errors.py
      - pipeline/utils/files.py
      - pipeline/utils/log.py
      - pipeline/utils/process.py
      - pipeline/utils/progress.py
      - pipeline/utils/workers.py
    outs:
      - artifacts/fetched

  preprocess:
    desc: Select the recipe, then split, preprocess and pack the images.
    cmd: python -m pipeline.stages preprocess
    params:
      - data
      - train.recipe
    deps:
      - artifacts/fetched
      - recipes
      - pipeline/__init__.py
      - pipeline/config/descriptor.py
      - pipeline/config/params.py
      - pipeline/config/project_root.py
      - pipeline/config/recipe_input.py
      - pipeline/config/validation.py
      - pipeline/data/directory/class_names.py
      - pipeline/data/directory/image_lookup.py
      - pipeline/data/directory/label_coverage.py
      - pipeline/data/directory/label_table.py
      - pipeline/data/directory/labels.py
      - pipeline/data/directory/layout.py
      - pipeline/data/directory/listing.py
      - pipeline/data/directory/source.py
      - pipeline/data/directory/split_assignment.py
      - pipeline/data/directory/split_checks.py
      - pipeline/data/holdout.py
      - pipeline/data/manifest.py
      - pipeline/data/published_source.py
      - pipeline/data/readers.py
      - pipeline/data/source.py
      - pipeline/formats/data_check.py
      - pipeline/formats/packed_dataset.py
      - pipeline/images/conversion.py
      - pipeline/images/decode.py
      - pipeline/images/discovery.py
      - pipeline/images/ink/color_detection.py
      - pipeline/images/ink/components.py
      - pipeline/images/ink/contrast.py
      - pipeline/images/ink/detection.py
      - pipeline/images/ink/normalization.py
      - pipeline/images/ink/operations.py
      - pipeline/images/ink/page_borders.py
      - pipeline/images/ink/preprocess.py
      - pipeline/images/ink/ruled_lines.py
      - pipeline/images/ink/segmentation.py
      - pipeline/images/ink/stroke_analysis.py
      - pipeline/images/memory_limit.py
      - pipeline/images/preprocess.py
      - pipeline/images/spec.py
      - pipeline/project/paths.py
      - pipeline/stages/__main__.py
      - pipeline/stages/preprocess.py
      - pipeline/utils/cpu.py
      - pipeline/utils/errors.py
      - pipeline/utils/files.py
      - pipeline/utils/log.py
      - pipeline/utils/process.py
      - pipeline/utils/progress.py
      - pipeline/utils/workers.py
    outs:
      - artifacts/packed
      - artifacts/recipe

  train:
    desc: Train the network, in a new MLflow run.
    cmd: python -m pipeline.stages train
    params:
      - seed
      - data
      - train
    deps:
      - artifacts/packed
      - artifacts/recipe
      - networks
      - pipeline/__init__.py
      - pipeline/config/layer_specs.py
      - pipeline/config/params.py
      - pipeline/config/project_root.py
      - pipeline/config/recipe.py
      - pipeline/config/validation.py
      - pipeline/export/tracing.py
      - pipeline/export/trial_export.py
      - pipeline/formats/packed_dataset.py
      - pipeline/formats/training_record.py
      - pipeline/images/spec.py
      - pipeline/models/backbone.py
      - pipeline/models/custom_module.py
      - pipeline/models/inference.py
      - pipeline/models/layers.py
      - pipeline/models/network.py
      - pipeline/models/storage.py
      - pipeline/models/test_time_augmentation.py
      - pipeline/models/warm_start.py
      - pipeline/models/whitening.py
      - pipeline/models/winograd.py
      - pipeline/project/checkpoint_directory.py
      - pipeline/project/paths.py
      - pipeline/project/training_record_builder.py
      - pipeline/stages/__main__.py
      - pipeline/stages/train.py
      - pipeline/tracking/database.py
      - pipeline/tracking/heartbeat.py
      - pipeline/tracking/locks.py
      - pipeline/tracking/outbox.py
      - pipeline/tracking/provenance.py
      - pipeline/tracking/run.py
      - pipeline/tracking/store.py
      - pipeline/training/adaptive_descent.py
      - pipeline/training/augmentation.py
      - pipeline/training/checkpoints.py
      - pipeline/training/collectives.py
      - pipeline/training/compilation.py
      - pipeline/training/cuda_graphs.py
      - pipeline/training/data_module.py
      - pipeline/training/device.py
      - pipeline/training/early_stopping.py
      - pipeline/training/graphed_batches.py
      - pipeline/training/graphed_step.py
      - pipeline/training/launcher.py
      - pipeline/training/lightning_module.py
      - pipeline/training/muon.py
      - pipeline/training/optimizers.py
      - pipeline/training/plan.py
      - pipeline/training/step_state.py
      - pipeline/training/stroke_augmentation.py
      - pipeline/training/trainer.py
      - pipeline/utils/cpu.py
      - pipeline/utils/errors.py
      - pipeline/utils/files.py
      - pipeline/utils/log.py
      - pipeline/utils/process.py
      - pipeline/utils/progress.py
      - pipeline/utils/workers.py
    outs:
      - artifacts/trained

  evaluate:
    desc: Evaluate and calibrate the network, and write the report.
    cmd: python -m pipeline.stages evaluate
    deps:
      - artifacts/packed
      - artifacts/trained
      - networks
      - pipeline/__init__.py
      - pipeline/config/layer_specs.py
      - pipeline/config/params.py
      - pipeline/config/project_root.py
      - pipeline/config/recipe.py
      - pipeline/config/validation.py
      - pipeline/evaluation/calibration.py
      - pipeline/evaluation/data_report.py
      - pipeline/evaluation/dvc_plots.py
      - pipeline/evaluation/evaluator.py
      - pipeline/evaluation/feature_maps.py
      - pipeline/evaluation/label_errors.py
      - pipeline/evaluation/metrics.py
      - pipeline/evaluation/plots.py
      - pipeline/evaluation/report.html
      - pipeline/evaluation/report.py
      - pipeline/formats/calibration.py
      - pipeline/formats/data_check.py
      - pipeline/formats/packed_dataset.py
      - pipeline/formats/predictions.py
      - pipeline/formats/training_record.py
      - pipeline/images/spec.py
      - pipeline/models/backbone.py
      - pipeline/models/custom_module.py
      - pipeline/models/inference.py
      - pipeline/models/layers.py
      - pipeline/models/network.py
      - pipeline/models/storage.py
      - pipeline/models/summary.py
      - pipeline/models/test_time_augmentation.py
      - pipeline/models/whitening.py
      - pipeline/models/winograd.py
      - pipeline/project/paths.py
      - pipeline/project/result_upload.py
      - pipeline/rendering/csv_escape.py
      - pipeline/rendering/html.py
      - pipeline/rendering/text_table.py
      - pipeline/stages/__main__.py
      - pipeline/stages/evaluate.py
      - pipeline/tracking/database.py
      - pipeline/tracking/heartbeat.py
      - pipeline/tracking/locks.py
      - pipeline/tracking/outbox.py
      - pipeline/tracking/provenance.py
      - pipeline/tracking/run.py
      - pipeline/tracking/store.py
      - pipeline/tracking/upload_process.py
      - pipeline/training/device.py
      - pipeline/utils/cpu.py
      - pipeline/utils/errors.py
      - pipeline/utils/files.py
      - pipeline/utils/log.py
      - pipeline/utils/process.py
      - pipeline/utils/progress.py
    outs:
      - artifacts/evaluation
      - artifacts/report.html

  export:
    desc: Write the ONNX file, check it against PyTorch, and measure it.
    cmd: python -m pipeline.stages export
    params:
      # Every valid key already affects this stage through its inputs. The whole file is listed so
      # that adding an unknown key, which no stage lists, reruns this stage and raises an error.
      - params.yaml:
    deps:
      - artifacts/evaluation
      - artifacts/packed
      - artifacts/report.html
      - artifacts/trained
      - networks
      - pipeline/__init__.py
      - pipeline/config/layer_specs.py
      - pipeline/config/params.py
      - pipeline/config/project_root.py
      - pipeline/config/recipe.py
      - pipeline/config/validation.py
      - pipeline/evaluation/calibration.py
      - pipeline/evaluation/metrics.py
      - pipeline/evaluation/significance.py
      - pipeline/export/exporter.py
      - pipeline/export/int8/calibration.py
      - pipeline/export/int8/fp32_fallback.py
      - pipeline/export/int8/graph_index.py
      - pipeline/export/int8/graph_rewrites.py
      - pipeline/export/int8/input_convolution.py
      - pipeline/export/int8/quantization_params.py
      - pipeline/export/int8/quantizer.py
      - pipeline/export/int8/selection.py
      - pipeline/export/int8/weight_rounding.py
      - pipeline/export/novelty.py
      - pipeline/export/onnx_graph.py
      - pipeline/export/parity.py
      - pipeline/export/thresholds.py
      - pipeline/export/tracing.py
      - pipeline/formats/calibration.py
      - pipeline/formats/data_check.py
      - pipeline/formats/model_metadata.py
      - pipeline/formats/packed_dataset.py
      - pipeline/formats/predictions.py
      - pipeline/formats/training_record.py
      - pipeline/images/spec.py
      - pipeline/models/backbone.py
      - pipeline/models/custom_module.py
      - pipeline/models/inference.py
      - pipeline/models/layers.py
      - pipeline/models/network.py
      - pipeline/models/storage.py
      - pipeline/models/test_time_augmentation.py
      - pipeline/models/whitening.py
      - pipeline/models/winograd.py
      - pipeline/project/paths.py
      - pipeline/project/result_upload.py
      - pipeline/scoring/onnx_model.py
      - pipeline/stages/__main__.py
      - pipeline/stages/export.py
      - pipeline/tracking/database.py
      - pipeline/tracking/heartbeat.py
      - pipeline/tracking/locks.py
      - pipeline/tracking/outbox.py
      - pipeline/tracking/provenance.py
      - pipeline/tracking/run.py
      - pipeline/tracking/store.py
      - pipeline/tracking/upload_process.py
      - pipeline/utils/cpu.py
      - pipeline/utils/errors.py
      - pipeline/utils/files.py
      - pipeline/utils/log.py
      - pipeline/utils/process.py
      - pipeline/utils/progress.py
    outs:
      - artifacts/model.onnx
      - artifacts/model.fp32.onnx
      - artifacts/answers.json
      # A persistent output excludes a stage from DVC's run cache. This stage therefore runs even if
      # the others are restored, and creates the model's MLflow run if the store lacks it.
      - artifacts/export.json:
          persist: true

metrics:
  - artifacts/evaluation/metrics.json
  - artifacts/export.json

plots:
  - artifacts/evaluation/train_loss.json:
      title: Training loss
      x: step
      y: train_loss
  - artifacts/evaluation/epoch_val_accuracy.json:
      title: Validation accuracy
      x: step
      y: epoch_val_accuracy
  - artifacts/evaluation/confusion.json:
      title: Test images
      template: confusion
      x: answer
      y: true_class
  - precision:
      title: Precision by class
      template: bar_horizontal
      x: precision
      y:
        artifacts/evaluation/per_class.json: name
  - recall:
      title: Recall by class
      template: bar_horizontal
      x: recall
      y:
        artifacts/evaluation/per_class.json: name
