"""`tpcc tune`: it prepares data and chooses settings, and the library's one trainer does the rest."""
