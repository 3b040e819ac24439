"""Tables, plots, significance and HTML pages."""
