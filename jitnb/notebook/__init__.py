"""The magics, their cards and the widgets. They read only the public API and the journal."""
