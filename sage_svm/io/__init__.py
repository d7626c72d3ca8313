"""Input validation, table encoding, datasets and data file formats."""
