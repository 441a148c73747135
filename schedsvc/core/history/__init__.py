"""Stories and accounts of work, made from commits."""
