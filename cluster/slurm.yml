# bids_petvae BIDS_DIR OUTPUT_DIR group --use-plugin cluster/slurm.yml --omp-nthreads 4
plugin: SLURM
plugin_args:
  # Add your --partition and --account. --cpus-per-task is set from --omp-nthreads.
  sbatch_args: --mem=8G --time=2:00:00
  max_jobs: 50
