/*
 * container.c - the settings of a node's container, and the script that it runs at every start.
 */
#include "providers/clouds/docker/docker.h"

#define USUAL_IMAGE "ubuntu:24.04"

/*
 * Its arguments are the public key and the command that runs user_data. After a failure it stays,
 * or the restart policy would hide the reason behind the next try. Host keys that came with the
 * image are shared by all who have it, so they are not used.
 */
static const char boot_text[] =
    "echo '" DOCKER_SAYS_STARTING "'\n"
    "exec 3>&1 </dev/null\n"
    "node=" DOCKER_NODE_DIRECTORY " agent=" DOCKER_AGENT_DIRECTORY "\n"
    "exec >$node/boot.log 2>&1\n"
    "fail() {\n"
    "    echo \"" DOCKER_SAYS_FAILED "$1: $(tail -n 2 $node/boot.log | tr '\\r\\n' '  ')\" >&3\n"
    "    while sleep 3600; do :; done\n"
    "    exit 1\n"
    "}\n"
    "has() { command -v \"$1\" >/dev/null; }\n"
    "install_sshd() {\n"
    "    if has apt-get; then\n"
    "        apt-get update && DEBIAN_FRONTEND=noninteractive \\\n"
    "            apt-get install -y --no-install-recommends openssh-server\n"
    "    elif has apk; then apk add --no-cache openssh\n"
    "    elif has dnf; then dnf install -y openssh-server openssh-clients\n"
    "    elif has yum; then yum install -y openssh-server openssh-clients\n"
    "    elif has zypper; then zypper -n install openssh\n"
    "    else echo 'it has no apt-get, apk, dnf, yum or zypper; use an image with OpenSSH'\n"
    "    fi\n"
    "}\n"
    "PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin\n"
    "has sshd || install_sshd\n"
    "sshd=$(command -v sshd) || fail 'the image has no sshd, and it could not be installed'\n"
    "if [ ! -e $node/booted ]; then\n"
    "    [ -e $node/host_key ] || ssh-keygen -q -t ed25519 -N '' -f $node/host_key\n"
    "    (umask 077 && mkdir -p ~/.ssh && printf '\\n%s\\n' \"$1\" >>~/.ssh/authorized_keys &&\n"
    "        env | grep -vE '^(HOME|HOSTNAME|PWD|SHLVL|TERM|_)=' >~/.ssh/environment) ||\n"
    "        fail 'the key could not be stored'\n"
    "    sed -i 's/^root:![^:]*:/root:*:/' /etc/shadow\n"
    "    printf '%s\\n' \"HostKey $node/host_key\" 'PermitRootLogin without-password' \\\n"
    "        'AuthenticationMethods publickey' 'PermitUserEnvironment yes' 'PidFile none' \\\n"
    "        'MaxStartups 100' 'Subsystem sftp internal-sftp' >$node/sshd_config\n"
    "    : >$node/booted\n"
    "    /bin/sh -c \"$2\" >$node/user_data.log 2>&1 3>&- &\n"
    "fi\n"
    "mkdir -p /run/sshd\n"
    "\"$sshd\" -t -f $node/sshd_config || fail 'sshd cannot start'\n"
    "[ ! -x $agent/gpuprov-agent ] || $agent/gpuprov-agent launch $agent 3>&-\n"
    "echo 'gpuprov: ready' >&3\n"
    "exec \"$sshd\" -D -f $node/sshd_config 3>&-\n";

const char *docker_image(const struct offer *offer)
{
    return offer->image ? offer->image : USUAL_IMAGE;
}

/* The engine picks each port of the host, since the nodes of a cluster share that host. */
static void ports_add(json_object *exposed, json_object *bindings, const struct rule *rule)
{
    bool open = str_equal(rule->source, RULE_FROM_ANYWHERE);

    for (int port = rule->first; port <= rule->last; port++) {
        g_autofree char *key = g_strdup_printf("%d/%s", port, rule->protocol);

        json_set(exposed, key, json_object_new_object());
        if (open || !json_get(bindings, key))
            json_set(bindings, key,
                     LIST(OBJECT({ "HostIp", TEXT(open ? "0.0.0.0" : DOCKER_LOOPBACK) },
                                 { "HostPort", TEXT("") })));
    }
}

static json_object *mounts_build(const struct cloud_call *call)
{
    json_object *mounts =
        LIST(OBJECT({ "Type", TEXT("volume") }, { "Target", TEXT(DOCKER_NODE_DIRECTORY) },
                    { "VolumeOptions", OBJECT({ "NoCopy", BOOLEAN(true) },
                                              { "Labels", stamp_tags(call->in.identity) }) }));

    if (!call->in.offer->volumes)
        return mounts;
    json_object_object_foreach(call->in.offer->volumes, name, path)
        json_object_array_add(mounts, OBJECT({ "Type", TEXT("volume") }, { "Source", TEXT(name) },
                                             { "Target", json_object_get(path) }));
    return mounts;
}

static json_object *gpus_build(const struct offer *offer)
{
    if (!offer->gpu_count)
        return NULL;
    return LIST(
        OBJECT({ "Count", NUMBER(offer->gpu_count) }, { "Capabilities", LIST(LIST(TEXT("gpu"))) }));
}

static void confinement_set(json_object *host, enum docker_confinement confinement)
{
    if (confinement == CONFINEMENT_NONE)
        json_set_bool(host, "Privileged", true);
    if (confinement != CONFINEMENT_RELAXED)
        return;
    json_set(host, "CapAdd", LIST(TEXT("SYS_ADMIN")));
    json_set(host, "SecurityOpt", LIST(TEXT("seccomp=unconfined"), TEXT("apparmor=unconfined")));
    json_set(host, "MaskedPaths", json_object_new_array());
    json_set(host, "ReadonlyPaths", json_object_new_array());
}

/* A label could never be lifted, so `protect` is left to the journal. */
static json_object *labels_build(const struct cloud_call *call)
{
    g_autoptr(json_object) offer = members_to_json(offer_members, call->in.offer);
    struct identity identity = *call->in.identity;
    json_object *labels;

    identity.protect = false;
    labels = stamp_tags(&identity);
    json_set_string(labels, DOCKER_LABEL_OFFER, json_text(offer));
    return labels;
}

/* With a terminal the log is plain text, and this driver can be read whatever the engine's is. */
json_object *docker_container(const struct cloud_call *call)
{
    const struct docker_spec *spec = (const struct docker_spec *)call->provider->spec;
    g_autofree char *user_data = boot_command(call, NULL);
    json_object *exposed = json_object_new_object(), *bindings = json_object_new_object();
    json_object *host = OBJECT(
        { "Init", BOOLEAN(true) }, { "RestartPolicy", OBJECT({ "Name", TEXT("unless-stopped") }) },
        { "LogConfig", OBJECT({ "Type", TEXT("json-file") }) },
        { "NetworkMode", TEXT(rest_prepared(call, SIDE_NETWORK, "id")) },
        { "PortBindings", bindings }, { "Mounts", mounts_build(call) },
        { "DeviceRequests", gpus_build(call->in.offer) }, { "ShmSize", NUMBER(spec->shm_size) });
    struct rule rule;

    EACH_JSON(text, call->in.offer->published)
        if (rule_parse(json_object_get_string(text), &rule))
            ports_add(exposed, bindings, &rule);
    confinement_set(host, spec->confinement);
    return OBJECT(
        { "Image", TEXT(docker_image(call->in.offer)) }, { "User", TEXT("0") },
        { "Entrypoint", LIST(TEXT("/bin/sh"), TEXT("-c"), TEXT(boot_text), TEXT("boot")) },
        { "Cmd", LIST(TEXT(call->in.public_key), TEXT(user_data ? user_data : ":")) },
        { "Tty", BOOLEAN(true) }, { "StopSignal", TEXT("SIGTERM") },
        { "Healthcheck", OBJECT({ "Test", LIST(TEXT("NONE")) }) }, { "Labels", labels_build(call) },
        { "ExposedPorts", exposed }, { "HostConfig", host });
}
