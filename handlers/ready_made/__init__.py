"""A folder for each family of ready-made handlers. Families import the files here, and never each other."""
