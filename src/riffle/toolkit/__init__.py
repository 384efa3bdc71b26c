"""The stages, with the file names and the rules for reruns that pretraining-data-toolkit has."""
