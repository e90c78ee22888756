"""Users' files, read into tables and records that know their source and line."""
