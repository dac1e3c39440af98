"""Problems, their legal domains, and recipes for inputs inside them."""
