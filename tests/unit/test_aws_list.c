/* What the AWS adapter makes of listings, and how it deletes and tags what they hold. */
#include "tests/support/aws_stub.h"

#define INSTANCES "Action=DescribeInstances\n"
#define RESERVATION(instances)                                                                     \
    "<reservationSet><item><reservationId>r-1</reservationId><groupSet/><instancesSet>" instances  \
    "</instancesSet></item></reservationSet>"
#define INSTANCE(id, state, rest)                                                                  \
    "<item><instanceId>" id "</instanceId><instanceState><name>" state                             \
    "</name></instanceState>" rest "</item>"
#define MINE "<tagSet>" STUB_CLUSTER_TAGS("me") "</tagSet>"

static const struct cloud_output *list(struct aws_stub *stub)
{
    return stub_call(stub, CLOUD_LIST, (struct cloud_input){ 0 });
}

static void test_an_instance_in_full(void)
{
    /* clang-format off */
    static const char reply[] = RESERVATION(INSTANCE(
        "i-1", "running",
        "<networkInterfaceSet><item><privateIpAddress>10.9.9.9</privateIpAddress></item>"
        "</networkInterfaceSet><imageId>ami-1</imageId><amiLaunchIndex>2</amiLaunchIndex>"
        "<instanceType>p5.48xlarge</instanceType><launchTime>2027-01-15T08:00:00.000Z</launchTime>"
        "<placement><availabilityZone>us-east-1c</availabilityZone></placement>"
        "<subnetId>subnet-1</subnetId><privateIpAddress>10.0.0.5</privateIpAddress>"
        "<ipAddress>192.0.2.5</ipAddress><instanceLifecycle>spot</instanceLifecycle>"
        "<capacityReservationId>cr-1</capacityReservationId><iamInstanceProfile>"
        "<arn>arn:aws:iam::1:instance-profile/team/trainer</arn></iamInstanceProfile><tagSet>"
        STUB_CLUSTER_TAGS("me") STUB_TAG("gpuprov:rank", "4") STUB_TAG("gpuprov:user", "ec2-user")
        STUB_TAG("team", " a &amp; b ") STUB_TAG("empty", "") STUB_TAG("aws:ec2:x", "y")
        "</tagSet>"));
    /* clang-format on */
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    const struct instance *instance;
    g_autoptr(json_object) offer = NULL;
    g_autoptr(json_object) access = NULL;

    stub_reply(stub, INSTANCES, reply);
    CU_ASSERT_FATAL(list(stub) != NULL);
    instance = array_at(((struct cloud_output *)future_value(stub->call))->instances, 0);
    offer = members_to_json(offer_members, &instance->offer);
    access = members_to_json(access_members, &instance->access);
    ASSERT_TEXT(stub_actions(stub),
                "DescribeInstances DescribeVolumes DescribeSecurityGroups DescribeKeyPairs");
    ASSERT_INT(stub_count(stub, "Filter.1.Name=tag:gpuprov:project\nFilter.1.Value.1=llama\n"), 4);
    ASSERT_INT(instance->state, INSTANCE_RUNNING);
    ASSERT_INT(instance->identity.rank, 6);
    ASSERT_INT(instance->batch_index, 2);
    ASSERT_INT(instance->launched_ms, INT64_C(1800000000000));
    CU_ASSERT_FALSE(instance->unfinished);
    ASSERT_TEXT(json_text(instance->identity.labels), "{\"team\":\" a & b \",\"empty\":\"\"}");
    ASSERT_TEXT(
        json_text(offer),
        "{\"zone\":\"us-east-1c\",\"instance_type\":\"p5.48xlarge\",\"gpu\":\"H100\","
        "\"gpu_count\":8,\"gpu_memory_mib\":81920,\"spot\":true,"
        "\"price_microusd\":55040000,\"price_estimated\":true,\"image\":\"ami-1\","
        "\"reservation\":\"cr-1\",\"subnet\":\"subnet-1\",\"instance_profile\":\"trainer\"}");
    ASSERT_TEXT(json_text(access), "{\"public_address\":\"192.0.2.5\",\"private_address\":"
                                   "\"10.0.0.5\",\"port\":22,\"user\":\"ec2-user\"}");
}

static void test_states_and_reasons(void)
{
    static const struct {
        const char *name, *code;
        enum instance_state state;
        const char *reason;
    } cases[] = {
        { "pending", "pending", INSTANCE_BOOTING, NULL },
        { "newly-invented", "", INSTANCE_BOOTING, NULL },
        { "stopping", "Client.UserInitiatedShutdown", INSTANCE_STOPPING, "why" },
        { "stopped", "Server.ScheduledStop", INSTANCE_STOPPED, "why" },
        { "shutting-down", "Server.InsufficientInstanceCapacity", INSTANCE_DELETING, "why" },
        { "terminated", "Server.SpotInstanceTermination", INSTANCE_GONE,
          "preempted (Server.SpotInstanceTermination)" },
    };
    AUTO(aws_stub) stub = aws_stub_new(NULL);

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        const struct instance *instance;

        stub_reply(stub, INSTANCES,
                   stub_printf(stub,
                               RESERVATION(INSTANCE("i-1", "%s",
                                                    "<stateReason><code>%s</code><message>why"
                                                    "</message></stateReason>")),
                               cases[i].name, cases[i].code));
        instance = array_at(list(stub)->instances, 0);
        ASSERT_INT(instance->state, cases[i].state);
        ASSERT_TEXT(instance->reason, cases[i].reason);
        ASSERT_TEXT(instance->access.user, "ubuntu");
        ASSERT_INT(instance->offer.price_microusd, PRICE_UNKNOWN);
    }
}

static void test_ten_thousand_instances_by_pages(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    g_autoptr(GPtrArray) ids = g_ptr_array_new_with_free_func(g_free);
    const struct cloud_output *out;

    for (int page = 0; page < 20; page++) {
        g_autoptr(GString) xml = g_string_new("<reservationSet><item><instancesSet>");

        for (int i = 0; i < 500; i++) {
            g_ptr_array_add(ids, g_strdup_printf("i-%d", page * 500 + i));
            g_string_append_printf(xml, INSTANCE("i-%d", "running", MINE), page * 500 + i);
        }
        g_string_append(xml, "</instancesSet></item></reservationSet>");
        if (page < 19)
            g_string_append_printf(xml, "<nextToken>p+%d/=</nextToken>", page + 1);
        stub_reply(stub, page ? stub_printf(stub, "NextToken=p+%d/=\n", page) : INSTANCES,
                   xml->str);
    }
    out = stub_call(stub, CLOUD_LIST, (struct cloud_input){ .ids = ids, .instances_only = true });
    ASSERT_INT(out ? out->instances->len : 0, 10000);
    ASSERT_INT(stub_count(stub, "Action=Describe"), 20);
}

static void test_a_second_look_is_only_for_missing_ids(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    g_autoptr(GPtrArray) many = g_ptr_array_new_with_free_func(g_free);
    const struct cloud_output *out;

    stub_reply(stub, INSTANCES, RESERVATION(INSTANCE("i-1", "running", MINE)));
    stub_reply(stub, "Name=instance-id", RESERVATION(INSTANCE("i-2", "running", "")));
    out = stub_call(stub, CLOUD_LIST,
                    (struct cloud_input){ .ids = stub_array(stub, "i-1", "i-2", "i-3", NULL) });
    ASSERT_SENT(stub, "Name=instance-id", "Value.1=i-2\nFilter.1.Value.2=i-3\nMaxResults");
    CU_ASSERT_FATAL(out && out->instances->len == 2);
    CU_ASSERT_PTR_NULL(((struct instance *)out->instances->pdata[1])->identity.owner);

    for (int i = 0; i < 201; i++)
        g_ptr_array_add(many, g_strdup_printf("i-gone%d", i));
    stub_call(stub, CLOUD_LIST, (struct cloud_input){ .ids = many });
    ASSERT_INT(stub_count(stub, "Name=instance-id"), 2);
    ASSERT_INT(stub_count(stub, "Value.201="), 0);
}

static void test_a_broken_reply_is_never_an_empty_listing(void)
{
    static const char *const bodies[] = {
        "",
        "<html><body>Sign in to the Wi-Fi</body></html>",
        "<DescribeInstancesResponse><reservationSet>",
        "<DescribeInstancesResponse/>",
        "<DescribeVolumesResponse><reservationSet/></DescribeVolumesResponse>",
        "<DescribeInstancesResponse>" RESERVATION("<item/>") "</DescribeInstancesResponse>",
        "<DescribeInstancesResponse>" RESERVATION(INSTANCE(
            "i-1", "running",
            "") "<item><instanceId>i-2</instanceId></item>") "</DescribeInstancesResponse>",
    };

    for (size_t i = 0; i < G_N_ELEMENTS(bodies); i++) {
        AUTO(aws_stub) stub = aws_stub_new(NULL);
        const struct cloud_output *out;

        stub_reply(stub, INSTANCES, RESERVATION(INSTANCE("i-1", "running", MINE)));
        stub_raw(stub, INSTANCES, 200, bodies[i]);
        stub_times(stub, 6);
        list(stub);
        ASSERT_FAILED(stub, ERR_TRANSIENT, "DescribeInstances: ");
        out = list(stub);
        ASSERT_INT(out ? out->instances->len : 0, 1);
    }
}

static void test_a_listing_without_its_sides_fails(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);

    stub_refuse(stub, "DescribeVolumes", 403, "UnauthorizedOperation",
                "You are not authorized. Encoded authorization failure message: abc");
    list(stub);
    ASSERT_FAILED(stub, ERR_CREDENTIALS,
                  "DescribeVolumes: You are not authorized. (UnauthorizedOperation)");
    CU_ASSERT_PTR_NOT_NULL(
        stub_call(stub, CLOUD_LIST, (struct cloud_input){ .instances_only = true }));
    ASSERT_TEXT(stub_actions(stub), "DescribeInstances");
}

static void test_rules_are_normalised(void)
{
    /* clang-format off */
    static const char groups[] = "<securityGroupInfo>"
        STUB_GROUP("sg-c", "vpc-1", STUB_CLUSTER_TAGS("me"),
            STUB_PORTS("tcp", "22", "22", STUB_FROM_RANGE("0.0.0.0/0")
                "<ipv6Ranges><item><cidrIpv6>::/0</cidrIpv6></item></ipv6Ranges>"
                "<prefixListIds><item><prefixListId>pl-1</prefixListId></item></prefixListIds>")
            STUB_ALL_PORTS(STUB_FROM_GROUP(STUB_ACCOUNT, "sg-c"))
            STUB_PORTS("udp", "80", "90", STUB_FROM_GROUP(STUB_ACCOUNT, "sg-p"))
            STUB_PORTS("udp", "80", "90", STUB_FROM_GROUP(STUB_ACCOUNT, "sg-theirs"))
            STUB_PORTS("icmp", "-1", "-1", STUB_FROM_GROUP("999", "sg-far")))
        STUB_GROUP("sg-p", "vpc-1", STUB_PROJECT_TAGS("me"),
            STUB_PORTS("tcp", "1", "1", STUB_FROM_RANGE("0.0.0.0/0")))
        STUB_GROUP("sg-theirs", "vpc-1", STUB_PROJECT_TAGS("other"),
            STUB_PORTS("tcp", "2", "2", STUB_FROM_RANGE("0.0.0.0/0")))
        "</securityGroupInfo>";
    /* clang-format on */
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    const struct cloud_output *out;

    stub_reply(stub, "DescribeSecurityGroups", groups);
    out = list(stub);
    CU_ASSERT_FATAL(out && out->sides->len == 3);
    ASSERT_TEXT(stub_join(stub, ((struct side *)out->sides->pdata[0])->rules),
                "all 0-0 cluster, icmp -1--1 999/sg-far, tcp 1-1 0.0.0.0/0, tcp 22-22 0.0.0.0/0, "
                "tcp 22-22 ::/0, tcp 22-22 pl-1, udp 80-90 project, udp 80-90 sg-theirs");
    ASSERT_INT(stub_count(stub, "DescribePlacementGroups") + stub_count(stub, "Addresses"), 0);
}

static void test_every_kind_of_side(void)
{
    /* clang-format off */
    static const char *const replies[][2] = {
        { "DescribeSecurityGroups", "<securityGroupInfo>"
          STUB_GROUP("sg-c", "vpc-1", STUB_CLUSTER_TAGS("me") STUB_TAG("gpuprov:fabric", "rdma"),
                     "") "</securityGroupInfo>" },
        { "DescribeVolumes", "<volumeSet>"
          "<item><volumeId>vol-1</volumeId><size>100</size><status>in-use</status><attachmentSet>"
          "<item><instanceId>i-1</instanceId></item></attachmentSet>" MINE "</item>"
          "<item><volumeId>vol-2</volumeId><size>1000</size><status>available</status>" MINE
          "</item>"
          "<item><volumeId>vol-3</volumeId><status>deleting</status>" MINE "</item></volumeSet>" },
        { "DescribeKeyPairs", "<keySet><item><keyPairId>key-1</keyPairId><keyName>k</keyName>" MINE
          "</item></keySet>" },
        { "DescribeAddresses", "<addressesSet><item><allocationId>eipalloc-1</allocationId>"
          "<publicIp>192.0.2.1</publicIp><instanceId/>" MINE "</item></addressesSet>" },
        { "DescribePlacementGroups", "<placementGroupSet><item><groupName>p</groupName>"
          "<groupId>pg-1</groupId><state>available</state>" MINE "</item></placementGroupSet>" },
    };
    /* clang-format on */
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    const char *text = "";

    for (size_t i = 0; i < G_N_ELEMENTS(replies); i++)
        stub_reply(stub, replies[i][0], replies[i][1]);
    for (const struct cloud_output *out = list(stub); out; out = NULL)
        EACH(const struct side, side, out->sides)
            text =
                stub_printf(stub, "%s%s %s %s %s %s %d\n", text, side_kind_name(side->kind),
                            side->id, side->name, side->identity.cluster,
                            side->instance_id ? side->instance_id : "-", (int)side->price_microusd);
    ASSERT_TEXT(text, "disk vol-1 vol-1 train i-1 11000\n"
                      "disk vol-2 vol-2 train - 110000\n"
                      "address eipalloc-1 192.0.2.1 train - 5000\n"
                      "placement group pg-1 p train - 0\n"
                      "firewall sg-c name-of-sg-c train - 0\n"
                      "key key-1 k train - 0\n");
}

static void test_regions(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    const struct cloud_output *out;

    stub_reply(stub, "DescribeRegions",
               "<regionInfo><item><regionName>us-west-2</regionName></item>"
               "<item><regionName>eu-north-1</regionName></item></regionInfo>");
    out = stub_call(stub, CLOUD_REGIONS, (struct cloud_input){ 0 });
    ASSERT_TEXT(out ? stub_join(stub, out->regions) : NULL, "eu-north-1, us-west-2");
}

static struct cloud_input three_targets(struct aws_stub *stub)
{
    static const struct instance targets[] = { { .id = (char *)"i-1" },
                                               { .id = (char *)"i-2" },
                                               { .id = (char *)"i-3" } };

    return (struct cloud_input){ .targets =
                                     stub_array(stub, targets, targets + 1, targets + 2, NULL) };
}

static void test_delete_and_start_take_one_request(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);

    stub_reply(stub, "InstanceId.1=i-1\nInstanceId.2=i-2\nInstanceId.3=i-3\n", "<instancesSet/>");
    CU_ASSERT_PTR_NOT_NULL(stub_call(stub, CLOUD_DELETE, three_targets(stub)));
    ASSERT_TEXT(stub_actions(stub), "TerminateInstances");
    CU_ASSERT_PTR_NOT_NULL(stub_call(stub, CLOUD_START, three_targets(stub)));
    ASSERT_TEXT(stub_actions(stub), "StartInstances");
}

static void test_one_instance_does_not_save_the_others_from_deletion(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);

    stub_reply(stub, "TerminateInstances", "<instancesSet/>");
    stub_refuse(stub, "=i-2\n", 400, "InvalidInstanceID.NotFound", "i-2 does not exist");
    CU_ASSERT_PTR_NOT_NULL(stub_call(stub, CLOUD_DELETE, three_targets(stub)));
    ASSERT_INT(stub_count(stub, "InstanceId.1=i-1\n") - stub_count(stub, "=i-1\n*=i-2"), 1);
    ASSERT_INT(stub_count(stub, "InstanceId.1=i-3\n"), 1);

    stub_refuse(stub, "=i-2\n", 400, "OperationNotPermitted", "i-2 may not be terminated");
    stub_call(stub, CLOUD_DELETE, three_targets(stub));
    ASSERT_FAILED(stub, ERR_BUSY, "i-2 may not be terminated");
    ASSERT_INT(stub_count(stub, "InstanceId.1=i-3\n"), 1);
}

static struct side side_of(enum side_kind kind, const char *id, const char *cluster)
{
    return (struct side){ kind, (char *)id, (char *)"name", { .cluster = (char *)cluster } };
}

static void test_cleanup_goes_in_order(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    struct side sides[] = {
        side_of(SIDE_KEY, "key-1", "a"),
        side_of(SIDE_FIREWALL, "sg-p", NULL),
        side_of(SIDE_FIREWALL, "sg-a", "a"),
        side_of(SIDE_FIREWALL, "sg-b", "b"),
        side_of(SIDE_PLACEMENT_GROUP, "pg-1", "a"),
        side_of(SIDE_ADDRESS, "eipalloc-1", "a"),
        side_of(SIDE_DISK, "vol-1", "a"),
    };
    struct cloud_input input = { .sides = stub_array(stub, sides, sides + 1, sides + 2, sides + 3,
                                                     sides + 4, sides + 5, sides + 6, NULL) };

    sides[2].rules = (GPtrArray *)stub_array(stub, "tcp 1-1 project", "tcp 2-2 sg-b", NULL);
    stub_refuse(stub, "DeleteVolume*VolumeId=vol-1", 400, "InvalidVolume.NotFound", "gone");
    stub_reply(stub, "ReleaseAddress*AllocationId=eipalloc-1", "<return>true</return>");
    stub_refuse(stub, "DeletePlacementGroup*GroupName=name", 400, "InvalidPlacementGroup.Unknown",
                "");
    stub_reply(stub, "SecurityGroup*GroupId=", "<return>true</return>");
    stub_reply(stub, "DeleteKeyPair*KeyName=name", "<return>true</return>");
    CU_ASSERT_PTR_NOT_NULL(stub_call(stub, CLOUD_CLEANUP, input));
    ASSERT_TEXT(stub_actions(stub),
                "DeleteVolume ReleaseAddress DeletePlacementGroup RevokeSecurityGroupIngress "
                "DeleteSecurityGroup DeleteSecurityGroup DeleteSecurityGroup DeleteKeyPair");
    ASSERT_SENT(stub, "Revoke", "IpPermissions.1.Groups.1.GroupId=sg-b");
    ASSERT_SENT(stub, "DeleteSecurityGroup", "GroupId=sg-p");

    stub_refuse(stub, "DeletePlacementGroup", 400, "InvalidPlacementGroup.InUse", "in use");
    stub_times(stub, 5);
    stub_call(stub, CLOUD_CLEANUP, input);
    ASSERT_FAILED(stub, ERR_TRANSIENT, "in use");
    ASSERT_INT(stub_count(stub, "DeleteSecurityGroup"), 0);

    stub_refuse(stub, "DeleteSecurityGroup*sg-a", 400, "DependencyViolation", "has a dependent");
    stub_call(stub, CLOUD_CLEANUP, input);
    ASSERT_FAILED(stub, ERR_TRANSIENT, "has a dependent");
    ASSERT_INT(stub_count(stub, "GroupId=sg-p"), 0);
}

static void test_tagging_leaves_ranks_alone(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    struct instance target = { .id = (char *)"i-1", .identity.owner = (char *)"other" };
    struct side own = side_of(SIDE_FIREWALL, "sg-c", "train");
    struct side shared = side_of(SIDE_FIREWALL, "sg-p", NULL);
    struct cloud_input input = { .targets = stub_array(stub, &target, NULL),
                                 .sides = stub_array(stub, &own, &shared, NULL) };

    stub->identity.protect = true;
    stub->identity.labels = json_parse("{\"team\": \"a&b =+%\"}", -1, &stub->err);
    stub_reply(stub, "Tags\n", "<return>true</return>");
    CU_ASSERT_PTR_NOT_NULL(stub_call(stub, CLOUD_TAG, input));
    ASSERT_TEXT(stub_actions(stub), "CreateTags CreateTags");
    ASSERT_SENT(stub, "=i-1",
                "Tag.2.Key=gpuprov:owner\nTag.2.Value=me\nTag.3.Key=gpuprov:cluster\n"
                "Tag.3.Value=train\nTag.4.Key=gpuprov:protect\nTag.4.Value=true\nTag.5.Key=team\n"
                "Tag.5.Value=a&b =+%\nResourceId.1=i-1\nResourceId.2=sg-c\n");
    ASSERT_SENT(stub, "=sg-p", "Tag.2.Value=me\n");
    ASSERT_INT(stub_count(stub, "gpuprov:cluster*=sg-p") + stub_count(stub, "gpuprov:rank"), 0);

    input.dropped_labels = stub_array(stub, "old", NULL);
    stub_call(stub, CLOUD_TAG, input);
    ASSERT_SENT(stub, "DeleteTags", "Tag.1.Key=old\nResourceId.1=i-1\n");
}

static void test_restored_tags_give_the_rank_back(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    struct instance target = { .id = (char *)"i-1",
                               .batch_index = 2,
                               .identity = { .attempt = (char *)"a0", .rank = 6, .disk = 9 } };

    stub_reply(stub, "CreateTags", "<return>true</return>");
    stub_call(stub, CLOUD_TAG, (struct cloud_input){ .targets = stub_array(stub, &target, NULL) });
    ASSERT_SENT(stub, "CreateTags", "Tag.4.Value=a0\nTag.5.Key=gpuprov:rank\nTag.5.Value=4\n");
    ASSERT_SENT(stub, "CreateTags", "Tag.7.Key=gpuprov:disk\nTag.7.Value=9\n");
}

const struct test tests[] = {
    { TEST(test_an_instance_in_full) },
    { TEST(test_states_and_reasons) },
    { TEST(test_ten_thousand_instances_by_pages) },
    { TEST(test_a_second_look_is_only_for_missing_ids) },
    { TEST(test_a_broken_reply_is_never_an_empty_listing) },
    { TEST(test_a_listing_without_its_sides_fails) },
    { TEST(test_rules_are_normalised) },
    { TEST(test_every_kind_of_side) },
    { TEST(test_regions) },
    { TEST(test_delete_and_start_take_one_request) },
    { TEST(test_one_instance_does_not_save_the_others_from_deletion) },
    { TEST(test_cleanup_goes_in_order) },
    { TEST(test_tagging_leaves_ranks_alone) },
    { TEST(test_restored_tags_give_the_rank_back) },
    { 0 },
};
