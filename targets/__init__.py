"""Maps the `vector` stage onto a chip. `families.py` lists the ways in which that is done."""
