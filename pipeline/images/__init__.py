"""Image discovery, decoding and preprocessing, shared by training and scoring."""
