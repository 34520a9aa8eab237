"""Each row measures one kind of work and yields its figures."""
