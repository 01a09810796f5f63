"""What a finished run or sweep tells people: report.html, the model card, and MLflow."""
