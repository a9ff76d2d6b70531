"""Finding a deployed stage, and reading where its versions stand."""
