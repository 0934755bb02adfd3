"""One module per DVC stage, which reads its inputs, calls other packages and writes its outputs."""
