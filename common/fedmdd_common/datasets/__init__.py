"""The pipeline from recordings to subjects with features, shared by training, checks and prediction."""
