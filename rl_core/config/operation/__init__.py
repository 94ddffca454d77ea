"""The sections that say how a run is saved, guarded and tracked. None of them changes what it learns."""
