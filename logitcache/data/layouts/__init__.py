"""Works out a data set's splits and classes from its folders and files."""
