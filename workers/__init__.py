"""Workers: one model instance each, on one or more ranks."""
