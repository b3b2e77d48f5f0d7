"""What is done with a finished run or a saved model: exporting it, scoring it and labelling images with it."""
