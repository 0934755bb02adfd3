"""A user's image directory as a data source. The directory is never modified.

The fetch stage lists the files (`listing`), decodes and hashes them (`scan`) and finds duplicates
(`duplicates`). The preprocess stage derives labels (`labels`) from the subdirectories (`layout`),
a pattern or a CSV file (`label_table`), assigns splits (`split_assignment`), and streams the
preprocessed images (`source`).
"""
