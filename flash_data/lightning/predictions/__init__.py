"""`PredictionWriter`. Only `writer.py` can be imported without pyarrow."""
