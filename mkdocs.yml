# The manual as a site. `make site` builds it with Zensical, which reads MkDocs' format.
site_name: dirgeo
site_description: Pretrain Megatron-Core models with the parallel part of each attention update removed
site_dir: build/site
extra_css: [site.css]

theme:
  font: false # no requests to a font server
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# Only what GitHub renders too, since the pages are read there as well.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

validation:
  invalid_links: true
  invalid_link_anchors: true

nav:
  - Home: README.md
  - Tutorials:
      - tutorials/text-to-verdict.md
      - tutorials/edit-and-score.md
  - How to:
      - Decide:
          - how-to/ab.md
          - how-to/comparing.md
      - Train:
          - how-to/data.md
          - how-to/training.md
          - how-to/config.md
          - how-to/watching.md
          - how-to/resuming.md
          - how-to/annealing.md
          - how-to/longer-context.md
          - how-to/branching.md
          - how-to/own-setup.md
      - Scale up:
          - how-to/qualify.md
          - how-to/deepspeed.md
          - how-to/recipes.md
          - how-to/clusters.md
      - Use a model:
          - how-to/conversion.md
          - how-to/hugging-face.md
          - how-to/evaluation.md
          - how-to/serving.md
          - how-to/analysis.md
      - Fix and change:
          - how-to/troubleshooting.md
          - how-to/extending.md
  - Reference:
      - reference/launch.md
      - reference/megatron-flags.md
      - reference/families.md
      - reference/edited-models.md
      - reference/api.md
      - reference/support.md
      - reference/testing.md
      - reference/performance.md
  - Explanation:
      - explanation/method.md
      - explanation/evidence.md
      - explanation/findings.md
      - explanation/verdict.md
      - explanation/verification.md
      - explanation/kernels.md
      - explanation/architecture.md
