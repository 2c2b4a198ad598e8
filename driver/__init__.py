"""The rewrite loop, the pipeline, the report and the command line."""
