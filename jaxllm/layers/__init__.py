"""The building blocks of models, and how they declare and reach their state."""
