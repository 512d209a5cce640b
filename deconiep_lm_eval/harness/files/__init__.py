"""Users' own tables and benchmark files, as people save them."""
