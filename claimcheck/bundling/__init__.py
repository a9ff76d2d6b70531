"""A folder becomes a zip. Nothing here imports the CDK."""
