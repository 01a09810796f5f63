"""What a finished run or sweep tells people: report.html and MLflow."""
