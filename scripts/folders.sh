# Sourced by the other scripts.
source_folders=(base model ir frontend passes codegen runtime engine train diagnose api cli)
