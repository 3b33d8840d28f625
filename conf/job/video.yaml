# A video's surprise maps, their time course, an overlay video and a contact sheet.
_target_: surprise_ppl.experiments.jobs.video.run
standalone: true
path: null         # a video file; null generates a demonstration clip
model: itti_baldi  # or any other name in sp.vision.MODELS
options: null      # the model's own settings, as in job.options.forgetting=0.8
blur: 0            # a Gaussian's σ, in cells
grid: null         # [columns,rows]; null gives about 1,200 square cells
channels: false    # true keeps the model's channels apart
interval: null     # seconds; also averages the time course over intervals of this length
overlay: true
strict: true       # false maps what is left of a truncated or damaged file
