"""`tpcc export`: a run, in the files of the tools that will serve it."""
