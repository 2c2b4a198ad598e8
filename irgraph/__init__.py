"""The IR: onnx_ir's graph, with typed views, a builder, local shapes, regions and edits."""
