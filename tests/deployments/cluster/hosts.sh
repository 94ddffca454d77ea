#!/bin/sh
# Makes three hosts, node-0 to node-2 at 192.0.2.1 to 192.0.2.3, and runs its arguments on the first.
# Everything is inside new namespaces, which have no route out and end with the command.
set -eu
if [ "${1:-}" != --inside ]; then
    exec unshare --map-root-user --net --mount --uts sh "$0" --inside "$@"
fi
shift
PATH=$PATH:/usr/sbin:/sbin

hostname localhost  # As on many clusters, a host's own name does not give an address that the others can reach.
mount -t tmpfs none /run
ip link add switch up type bridge
for node in 0 1 2; do
    ip netns add node-$node
    ip link add port-$node up master switch type veth peer name fabric netns node-$node
    nsenter --net=/run/netns/node-$node ip -batch - <<END
address add 192.0.2.$((node + 1))/24 dev fabric
link set fabric up
link set lo up
END
done
nsenter --net=/run/netns/node-0 "$@"  # This shell stays, because the switch would end with it.
