"""Models on disk: GraphDefs, functions, SavedModels, MetaGraphs and op definitions."""
