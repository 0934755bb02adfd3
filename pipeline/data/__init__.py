"""Data sources: downloading, reading, labeling and splitting images for the preprocess stage."""
