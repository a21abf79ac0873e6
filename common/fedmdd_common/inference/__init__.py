"""Using a trained model: prediction, out-of-distribution detection, adaptation and attribution."""
