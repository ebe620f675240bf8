#!/usr/bin/env bash
# rotex in shell pipelines. Usage: pipelines.sh DIRECTORY IMAGE. It writes to the working directory.
set -euo pipefail
directory=$1 image=$2
export ROTEX_INDEX=pipelines.h5

# Index exactly the files that find chooses.
find "$directory" -name '*.png' -print0 | rotex index -0 --from-file - -m texture -m tiles

# Copy the three closest matches, whatever their names hold.
mkdir -p matches
rotex query "$image" -n 3 -0 | xargs -0 -I {} cp {} matches/

# Branch on whether anything is close: the status is 1 if nothing is.
if rotex query - --max-distance 0.2 < "$image" > /dev/null; then
  echo "seen before"
else
  echo "new texture"
fi

# Search one part of the collection, with several images as examples of one thing.
rotex query "$image" matches/ --combine --under "$(dirname "$image")" -n 1 | cut -f 3,5

# Count a directory's images by the class that they are given.
rotex classify "$directory" | cut -f 2 | sort | uniq -c

# List the files that can be deleted without loss. The status is 1 if there are none.
{ rotex dupes --redundant --format paths || [ $? -eq 1 ]; } | sed 's/^/copy: /'
