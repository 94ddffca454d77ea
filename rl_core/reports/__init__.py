"""Tables, charts and HTML pages that present runs to people."""
