# sha256sum on every core, twice over. It is driven as embedder.py is, ignores the rows, and prints bytes a microsecond.
while read -r _ seconds; do
    start=${EPOCHREALTIME//[!0-9]/} jobs=() bytes=0
    for _ in $(seq $((2 * $(nproc)))); do
        (ulimit -t 60 && exec sha256sum /dev/zero) &
        jobs+=($!)
    done
    sleep "$seconds"
    for job in "${jobs[@]}"; do
        read -r _ count <"/proc/$job/io"
        bytes=$((bytes + count))
    done
    end=${EPOCHREALTIME//[!0-9]/}
    kill "${jobs[@]}"
    wait
    echo $((bytes / (end - start)))
done
