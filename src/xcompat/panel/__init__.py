"""The panel in ComfyUI's page. `state` knows no app, `routes` only HTTP, and `comfyui` joins them to the app."""
