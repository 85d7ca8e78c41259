#!/bin/sh
# Prints "CALLER CALLEE" for the sources whose objects lie in the build folder $1.
cd "$(dirname "$0")/../.." || exit
for object in $(find "$1/CMakeFiles/tpcc_core.dir" -name '*.c.o'); do
  source=${object#*.dir/}
  source=${source%.o}
  [ -e "$source" ] && nm --portability --extern-only "$object" | sed "s|^|$source |"
done | awk '
  $3 == "U" { needs[$1, $2] }
  $3 != "U" { home[$2] = $1 }
  END {
    for (pair in needs) {
      split(pair, part, SUBSEP)
      if (part[2] in home) print part[1], home[part[2]]
    }
  }'
