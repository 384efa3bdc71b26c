"""One module or package for each step of a recipe, and for the shuffle and the token files that follow them."""
