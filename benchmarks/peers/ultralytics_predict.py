"""Score a directory by running the pipeline's exported network with Ultralytics' `predict`.

Usage: python benchmarks/peers/ultralytics_predict.py adapt MODEL ADAPTED_MODEL
       python benchmarks/peers/ultralytics_predict.py ADAPTED_MODEL DIRECTORY OUTPUT

The first form converts the model to the input format and metadata that Ultralytics expects.
"""

import csv
import json
import os
import sys

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}

BATCH_SIZE = 16


def adapt_model(model_path: str, output_path: str) -> None:
    """Write a copy of the model that takes NCHW floats from 0 to 1 instead of NHWC uint8."""
    import onnx
    from onnx import TensorProto, helper

    model = onnx.load(model_path)
    graph = model.graph
    properties = {entry.key: entry.value for entry in model.metadata_props}
    classes = json.loads(properties["classes"])
    image_size = graph.input[0].type.tensor_type.shape.dim[1].dim_value

    input_shape = ["batch", 3, image_size, image_size]
    graph.input[0].CopyFrom(helper.make_tensor_value_info("nchw", TensorProto.FLOAT, input_shape))
    graph.initializer.append(helper.make_tensor("max_pixel_value", TensorProto.FLOAT, [], [255]))
    conversion_nodes = [
        helper.make_node("Mul", ["nchw", "max_pixel_value"], ["scaled_nchw"]),
        helper.make_node("Transpose", ["scaled_nchw"], ["scaled_nhwc"], perm=[0, 2, 3, 1]),
        helper.make_node("Cast", ["scaled_nhwc"], ["images"], to=TensorProto.UINT8),
    ]
    for index, node in enumerate(conversion_nodes):
        graph.node.insert(index, node)
    del graph.output[1]  # Remove `novelty`, leaving `probabilities` as the only output.

    metadata = {
        "task": "classify",
        "imgsz": str([image_size, image_size]),
        "names": str(dict(enumerate(classes))),
    }
    helper.set_model_props(model, metadata)
    onnx.save(model, output_path)


def score_directory(model_path: str, image_directory: str, output_path: str) -> None:
    import onnx
    from ultralytics import YOLO

    image_size = onnx.load(model_path).graph.input[0].type.tensor_type.shape.dim[2].dim_value
    results = YOLO(model_path, task="classify").predict(
        image_directory, stream=True, batch=BATCH_SIZE, imgsz=image_size, verbose=False
    )
    rows = ((result.path, result.probs.top1, float(result.probs.top1conf)) for result in results)
    with open(output_path, "w", newline="") as output_file:
        csv.writer(output_file).writerows(rows)


if __name__ == "__main__":
    if sys.argv[1] == "adapt":
        adapt_model(*sys.argv[2:])
    else:
        score_directory(*sys.argv[1:])
