"""Check a whole job: train under each parallel layout, save, resume, and compare with one rank."""
