"""Workers as Ray actors. Each module here imports Ray, so this one imports none of them."""
