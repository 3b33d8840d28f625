# Maps of video, scored against where people looked.
_target_: surprise_ppl.experiments.jobs.gaze.run
standalone: true
clips: ???         # videos or saved maps: a file, a folder, a glob or {clip: file}
gaze: ???          # fixations or raw samples: a file, a glob or {clip: file}
model: null        # a list; null takes all saved maps, or else itti_baldi and the baselines
blur: null         # σ in cells, or a list to choose from by leaving clips out; null is [0, 0.5, 1, 2, 3, 4]
min_amplitude: 60  # pixels
start: 0.3         # seconds
lead: 0.03         # seconds from a saccade's onset to its fixation
panel: 4           # observers among whom agreement is counted
resamples: 2000
store: null        # a folder in which to keep the maps of videos
columns: null      # {time, x, y, duration, observer, clip, viewing or event: column}
kind: null         # fixations or samples
time_unit: null    # s, ms or us
clip_onset: null   # when the clip began on the gaze's clock: a number, {clip: number} or a column
video_box: null    # [left, top, width, height] of the video, in the gaze's units
pixels_per_degree: null
where: null        # from here on, as for dataset=table
recode: null
sheet: null
header: null
footer: null
decimal: null
encoding: null
