"""List the public names, by their module under `megatron_ext`. The API reference is generated from them.

They are every `__all__`, every import that the docs show, and what a released API reference has listed.
An example's import does not make a name public.
"""

PUBLIC = {
    "": "DirgeoError Edit",
    ".analysis.evaluation": "Evaluation Settings",
    ".analysis.evaluation.run": "evaluate_models",
    ".checkpoints.guard": "this_checkpoint_needs_its_dirgeo_edit",
    ".checkpoints.locate": "tracked_folder",
    ".cli.main": "main",
    ".compat": "prepare_megatron",
    ".convert": "Verifier export_checkpoint import_model",
    ".data.documents": "Documents HubDataset ReadOptions",
    ".data.preprocess": "Output Preprocessed preprocess",
    ".demo.corpus": "build_corpus read_passages",
    ".demo.launches": "demo_flags",
    ".files": "FolderKind check_output_folder",
    ".hf": "apply_edit attach_edit load_model load_tokenizer read_config refresh_code save_edited",
    ".hf.observe": "observe",
    ".mcore": "add_edit edit_recipe",
    ".training": "main",
    ".training.configure": "configure",
    ".training.model": "edited_block_spec prediction_layer_spec",
}
