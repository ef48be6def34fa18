"""Files and public data sets as rows, each with the description that reads new ones alike."""
