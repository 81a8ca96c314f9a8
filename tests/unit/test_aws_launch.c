/* How the AWS adapter prepares, creates and finishes a launch. */
#include <string.h>

#include "tests/support/aws_stub.h"

#define PUBLIC_KEY "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 me@laptop"
#define DEEP_LEARNING "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) "
#define ECS "al2023-ami-ecs-gpu-hvm-2023.0.20261230-kernel-6.1-x86_64-ebs"
#define IMAGE(id, name, date)                                                                      \
    "<item><imageId>" id "</imageId><imageState>available</imageState><name>" name "</name>"       \
    "<creationDate>" date "T00:00:00.000Z</creationDate><rootDeviceName>/dev/sda1"                 \
    "</rootDeviceName><blockDeviceMapping><item><deviceName>/dev/sdb</deviceName></item><item>"    \
    "<deviceName>/dev/sda1</deviceName><ebs><volumeSize>75</volumeSize></ebs></item>"              \
    "</blockDeviceMapping></item>"
#define GROUPS(groups) "<securityGroupInfo>" groups "</securityGroupInfo>"
#define PROJECT_GROUP(owner) STUB_GROUP("sg-p", "vpc-1", STUB_PROJECT_TAGS(owner), "")
#define SSH_RULE STUB_PORTS("tcp", "22", "22", STUB_FROM_RANGE("0.0.0.0/0"))
#define WANTED_RULES                                                                               \
    STUB_ALL_PORTS(STUB_FROM_GROUP(STUB_ACCOUNT, "sg-c"))                                          \
    SSH_RULE STUB_PORTS("udp", "80", "90", STUB_FROM_GROUP(STUB_ACCOUNT, "sg-p"))
#define LOOKS "DescribeSubnets DescribeSecurityGroups DescribeKeyPairs DescribeImages"
#define RUN "Action=RunInstances"

struct launch {
    struct aws_stub *stub;
    struct offer offer;
    struct cloud_input in;
};

static void launch_free(struct launch *launch)
{
    json_object_put(launch->in.prepared);
    aws_stub_free(launch->stub);
    g_free(launch);
}

DEFINE_AUTO(launch)

static void region_script(struct aws_stub *stub)
{
    /* clang-format off */
    static const char *const replies[][2] = {
        { "DescribeSubnets", "<subnetSet><item><subnetId>subnet-1</subnetId><vpcId>vpc-1</vpcId>"
          "<availabilityZone>us-east-1a</availabilityZone></item></subnetSet>" },
        { "DescribeImages", "<imagesSet>" IMAGE("ami-old", DEEP_LEARNING "20261101", "2026-11-01")
          IMAGE("ami-new", DEEP_LEARNING "20261201", "2026-12-01")
          IMAGE("ami-ecs", ECS, "2026-12-30") "</imagesSet>" },
        { "ImportKeyPair", "<keyPairId>key-1</keyPairId>" },
        { "CreateSecurityGroup", "<groupId>sg-p</groupId>" },
        { "CreateSecurityGroup*gpuprov:cluster", "<groupId>sg-c</groupId>" },
        { "CreatePlacementGroup", "<placementGroup><groupId>pg-1</groupId></placementGroup>" },
        { "Action=Authorize", "<return>true</return>" },
        { "Action=Revoke", "<return>true</return>" },
        { "CreateTags", "<return>true</return>" },
        { RUN, "<reservationId>r-1</reservationId><instancesSet>"
          "<item><instanceId>i-b</instanceId><amiLaunchIndex>1</amiLaunchIndex></item>"
          "<item><instanceId>i-a</instanceId><amiLaunchIndex>0</amiLaunchIndex></item>"
          "</instancesSet>" },
    };
    /* clang-format on */

    for (size_t i = 0; i < G_N_ELEMENTS(replies); i++)
        stub_reply(stub, replies[i][0], replies[i][1]);
}

/* Two nodes of the type, in a region that has none of our resources. */
static struct launch *launch_new(const char *type)
{
    struct launch *launch = g_new0(struct launch, 1);
    struct aws_stub *stub = launch->stub = aws_stub_new(NULL);

    launch->offer = (struct offer){ (char *)"us-east-1a", (char *)type, .price_microusd = 7 };
    launch->in = (struct cloud_input){
        .offer = &launch->offer,
        .candidate = &stub_cluster(stub, "gpus: T4")->first,
        .rules =
            stub_array(stub, "all 0-0 cluster", "tcp 22-22 0.0.0.0/0", "udp 80-90 project", NULL),
        .public_key = PUBLIC_KEY,
        .count = 2,
        .token = "token-1",
    };
    region_script(stub);
    return launch;
}

static bool prepare(struct launch *launch)
{
    const struct cloud_output *out = stub_call(launch->stub, CLOUD_PREPARE, launch->in);

    json_object_put(launch->in.prepared);
    launch->in.prepared = out ? json_object_get(out->prepared) : NULL;
    return out != NULL;
}

static const char *prepared(const struct launch *launch, const char *key)
{
    return json_get_string(launch->in.prepared, key);
}

static const struct cloud_output *create(struct launch *launch)
{
    CU_ASSERT(prepare(launch));
    return stub_call(launch->stub, CLOUD_CREATE, launch->in);
}

static void assert_nothing_made(struct aws_stub *stub)
{
    ASSERT_INT(stub_count(stub, "Action=Describe") + stub_count(stub, "GetCallerIdentity"),
               stub->requests->len);
}

static void test_prepare_in_an_empty_account(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");
    struct aws_stub *stub = launch->stub;

    CU_ASSERT(prepare(launch));
    ASSERT_TEXT(stub_actions(stub), LOOKS " ImportKeyPair CreateSecurityGroup CreateSecurityGroup "
                                          "AuthorizeSecurityGroupIngress");
    ASSERT_SENT(stub, "DescribeSubnets", "us-east-1a\nFilter.2.Name=default-for-az\n");
    ASSERT_SENT(stub, "DescribeImages", "Owner.1=amazon\n");
    ASSERT_SENT(stub, "ImportKeyPair", "PublicKeyMaterial=c3NoLWVkMjU1MTkgQUFBQU");
    ASSERT_INT(stub_count(stub, "TagSpecification.1.Tag.2.Key=gpuprov:owner\n"), 3);
    ASSERT_INT(stub_count(stub, "CreateSecurityGroup*VpcId=vpc-1\n"), 2);
    ASSERT_SENT(
        stub, "Authorize",
        "GroupId=sg-c\nIpPermissions.1.IpProtocol=-1\nIpPermissions.1.Groups.1.GroupId=sg-c\n"
        "IpPermissions.2.IpProtocol=tcp\nIpPermissions.2.FromPort=22\n"
        "IpPermissions.2.ToPort=22\nIpPermissions.2.IpRanges.1.CidrIp=0.0.0.0/0\n"
        "IpPermissions.3.IpProtocol=udp\nIpPermissions.3.FromPort=80\n"
        "IpPermissions.3.ToPort=90\nIpPermissions.3.Groups.1.GroupId=sg-p\n");
    CU_ASSERT_PTR_NULL(strstr(json_text(launch->in.prepared), "envsecret"));
}

static void test_names_tell_identities_and_keys_apart(void)
{
    static const char *const cases[][4] = {
        { "a-b", "c", "me", PUBLIC_KEY },    { "a", "b-c", "me", PUBLIC_KEY },
        { "A", "b-c", "me", PUBLIC_KEY },    { "a", "b-c", "you", PUBLIC_KEY },
        { "a", "b-c", "me", "ssh-rsa AAA" }, { "a", "b-c", "me", "ssh-rsa AAA renamed" },
    };
    g_autoptr(GHashTable) names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        AUTO(launch) launch = launch_new("g4dn.xlarge");

        str_set(&launch->stub->identity.project, cases[i][0]);
        str_set(&launch->stub->identity.cluster, cases[i][1]);
        str_set(&launch->stub->identity.owner, cases[i][2]);
        launch->in.public_key = cases[i][3];
        CU_ASSERT_FATAL(prepare(launch));
        g_hash_table_add(names, g_ascii_strdown(prepared(launch, "key"), -1));
    }
    ASSERT_INT(g_hash_table_size(names), G_N_ELEMENTS(cases) - 1);
}

static void test_prepare_reuses_what_was_adopted_and_nothing_else(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");
    struct aws_stub *stub = launch->stub;
    struct side given[] = { { .id = (char *)"sg-c" }, { .id = (char *)"key-9" } };
    const char *key;

    CU_ASSERT_FATAL(prepare(launch));
    key = stub_printf(stub, "gpuprov-llama-train-theirs%s", strrchr(prepared(launch, "key"), '-'));
    stub_reply(stub, "DescribeKeyPairs",
               stub_printf(stub,
                           "<keySet><item><keyPairId>key-9</keyPairId><keyName>%s</keyName>"
                           "<tagSet>" STUB_CLUSTER_TAGS("other") "</tagSet></item></keySet>",
                           key));
    stub_reply(stub, "DescribeSecurityGroups",
               GROUPS(STUB_GROUP("sg-a", "vpc-1", STUB_CLUSTER_TAGS("third"), SSH_RULE) STUB_GROUP(
                   "sg-c", "vpc-1", STUB_CLUSTER_TAGS("other"), WANTED_RULES) PROJECT_GROUP("me")));
    launch->in.sides = stub_array(stub, given, given + 1, NULL);
    CU_ASSERT(prepare(launch));
    ASSERT_TEXT(stub_actions(stub), "DescribeSecurityGroups DescribeKeyPairs");
    ASSERT_TEXT(prepared(launch, "key"), key);
    ASSERT_TEXT(prepared(launch, "cluster_group"), "sg-c");
}

static void test_a_group_in_another_vpc_is_not_used(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");

    stub_reply(launch->stub, "DescribeSecurityGroups",
               GROUPS(STUB_GROUP("sg-a", "vpc-2", STUB_CLUSTER_TAGS("me"), SSH_RULE)
                          STUB_GROUP("sg-b", "vpc-2", STUB_PROJECT_TAGS("me"), "")));
    CU_ASSERT(prepare(launch));
    ASSERT_TEXT(prepared(launch, "cluster_group"), "sg-c");
    ASSERT_TEXT(prepared(launch, "project_group"), "sg-p");
    ASSERT_SENT(launch->stub, "Authorize*\nGroupId=sg-a",
                "IpPermissions.2.Groups.1.GroupId=sg-b\n");
}

static void test_a_hand_edited_firewall_is_put_back(void)
{
    /* clang-format off */
    static const char groups[] = GROUPS(
        STUB_GROUP("sg-p", "vpc-1", STUB_PROJECT_TAGS("me"), SSH_RULE)
        STUB_GROUP("sg-c", "vpc-1", STUB_CLUSTER_TAGS("me"),
            STUB_ALL_PORTS(STUB_FROM_GROUP(STUB_ACCOUNT, "sg-c"))
            STUB_PORTS("udp", "80", "90", STUB_FROM_GROUP(STUB_ACCOUNT, "sg-p"))
            STUB_PORTS("icmp", "8", "-1", STUB_FROM_GROUP("999", "sg-far"))
            STUB_ALL_PORTS("<ipv6Ranges><item><cidrIpv6>::/0</cidrIpv6></item></ipv6Ranges>"
                "<prefixListIds><item><prefixListId>pl-1</prefixListId></item></prefixListIds>")));
    /* clang-format on */
    AUTO(launch) launch = launch_new("g4dn.xlarge");
    struct aws_stub *stub = launch->stub;

    launch->in.firewall_only = true;
    stub_reply(stub, "DescribeSecurityGroups", groups);
    CU_ASSERT(prepare(launch));
    ASSERT_TEXT(stub_actions(stub),
                "DescribeSubnets DescribeSecurityGroups RevokeSecurityGroupIngress "
                "RevokeSecurityGroupIngress AuthorizeSecurityGroupIngress");
    ASSERT_SENT(stub, "Revoke*\nGroupId=sg-p", "IpPermissions.1.FromPort=22\n");
    ASSERT_SENT(stub, "Revoke*\nGroupId=sg-c",
                "IpPermissions.1.IpProtocol=icmp\nIpPermissions.1.FromPort=8\n"
                "IpPermissions.1.ToPort=-1\nIpPermissions.1.Groups.1.UserId=999\n"
                "IpPermissions.1.Groups.1.GroupId=sg-far\nIpPermissions.2.IpProtocol=-1\n"
                "IpPermissions.2.Ipv6Ranges.1.CidrIpv6=::/0\nIpPermissions.3.IpProtocol=-1\n"
                "IpPermissions.3.PrefixListIds.1.PrefixListId=pl-1\n");
    ASSERT_SENT(stub, "Authorize", "IpPermissions.1.FromPort=22\n");
    ASSERT_INT(stub_count(stub, "Authorize*IpPermissions.2") + stub_count(stub, "Permissions.4"),
               0);
}

static void test_a_rule_that_is_there_does_not_keep_out_the_rest(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");
    struct aws_stub *stub = launch->stub;

    stub_refuse(stub, "Authorize*FromPort=22", 400, "InvalidPermission.Duplicate", "exists");
    stub_refuse(stub, "Authorize", 400, "InvalidGroup.NotFound", "sg-c does not exist");
    stub_times(stub, 6);
    CU_ASSERT(prepare(launch));
    ASSERT_INT(stub_count(stub, "IpPermissions.1.FromPort=80\n"), 1);
    stub_refuse(stub, "Authorize", 400, "InvalidGroup.NotFound", "sg-c does not exist");
    prepare(launch);
    ASSERT_FAILED(stub, ERR_TRANSIENT, "sg-c does not exist");
}

static void test_a_duplicate_is_looked_up(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");
    struct aws_stub *stub = launch->stub;
    const char *look = "DescribeSecurityGroups*=group-name*=gpuprov-llama-train-*=vpc-id*=vpc-1";

    stub_refuse(stub, "CreateSecurityGroup*gpuprov:cluster", 400, "InvalidGroup.Duplicate", "");
    stub_reply(stub, look,
               GROUPS(STUB_GROUP("sg-c", "vpc-1", STUB_CLUSTER_TAGS("me"), WANTED_RULES)));
    stub_reply(stub, look, GROUPS(""));
    stub_times(stub, 2);
    CU_ASSERT(prepare(launch));
    ASSERT_TEXT(prepared(launch, "cluster_group"), "sg-c");
    ASSERT_INT(stub_count(stub, "Authorize") + stub_count(stub, "CreateTags"), 0);

    stub_reply(stub, look, GROUPS(STUB_GROUP("sg-c", "vpc-1", "", WANTED_RULES)));
    CU_ASSERT(prepare(launch));
    ASSERT_SENT(stub, "CreateTags", "ResourceId.1=sg-c\nTag.1.Key=gpuprov:project\n");

    stub_reply(stub, look, GROUPS(STUB_GROUP("sg-c", "vpc-1", STUB_CLUSTER_TAGS("other"), "")));
    CU_ASSERT_FALSE(prepare(launch));
    ASSERT_FAILED(stub, ERR_INVALID, "now belongs to owner other");
    ASSERT_INT(stub_count(stub, "Authorize") + stub_count(stub, "CreateTags"), 0);
}

static void test_what_rules_an_offer_out_comes_before_anything_is_made(void)
{
    static const char *const cases[][3] = {
        { "DescribeImages", "<imagesSet/>", "name an image with `image`" },
        { "DescribeImages", "<imagesSet>" IMAGE("ami-1", "plain", "2026-12-01") "</imagesSet>",
          "name an image with `image`" },
        { "DescribeSubnets", "<subnetSet/>", "us-east-1a has no default subnet" },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        AUTO(launch) launch = launch_new("g4dn.xlarge");

        stub_reply(launch->stub, cases[i][0], cases[i][1]);
        prepare(launch);
        ASSERT_FAILED(launch->stub, ERR_UNAVAILABLE, cases[i][2]);
        assert_nothing_made(launch->stub);
    }
}

static void test_a_key_that_ec2_does_not_take(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");

    launch->in.public_key = "ecdsa-sha2-nistp256 AAAA";
    prepare(launch);
    ASSERT_FAILED(launch->stub, ERR_INVALID, "ssh-keygen -t ed25519");
    assert_nothing_made(launch->stub);
}

static void test_the_second_choice_of_image_brings_its_user_and_has_no_efa(void)
{
    AUTO(launch) launch = launch_new("p4d.24xlarge");
    struct aws_stub *stub = launch->stub;

    stub_reply(stub, "DescribeImages",
               "<imagesSet>" IMAGE("ami-ecs", ECS, "2026-12-30") "</imagesSet>");
    create(launch);
    ASSERT_SENT(stub, RUN, "ImageId=ami-ecs\n");
    ASSERT_INT(stub_count(stub, "Key=gpuprov:user\nTagSpecification.1.Tag.?.Value=ec2-user\n"), 1);
    stub->identity.fabric = true;
    prepare(launch);
    ASSERT_FAILED(stub, ERR_UNAVAILABLE, "`image`");
}

static void test_only_an_image_that_the_user_never_named_is_replaced(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");
    struct aws_stub *stub = launch->stub;

    launch->offer.image = (char *)"ami-old";
    create(launch);
    ASSERT_SENT(stub, RUN, "ImageId=ami-old\n");
    launch->offer.image = (char *)"ami-gone";
    stub_refuse(stub, "ImageId.1=ami-gone", 400, "InvalidAMIID.NotFound", "does not exist");
    create(launch);
    ASSERT_SENT(stub, RUN, "ImageId=ami-new\n");
    launch->in.candidate = &stub_cluster(stub, "gpus: T4, image: ami-gone")->first;
    prepare(launch);
    ASSERT_FAILED(stub, ERR_UNAVAILABLE, "image ami-gone is not available in us-east-1");
    assert_nothing_made(stub);
}

static void test_create(void)
{
    AUTO(launch) launch = launch_new("p4d.24xlarge");
    struct aws_stub *stub = launch->stub;
    const struct cloud_output *out;
    const struct instance *second;

    stub->identity.rank = 4;
    out = create(launch);
    ASSERT_TEXT(stub_actions(stub), "RunInstances");
    ASSERT_SENT(stub, RUN,
                "InstanceType=p4d.24xlarge\nMinCount=2\nMaxCount=2\nClientToken=token-1\n"
                "KeyName=gpuprov-llama-train-");
    ASSERT_SENT(
        stub, RUN,
        "MetadataOptions.HttpTokens=required\nImageId=ami-new\n"
        "BlockDeviceMapping.1.DeviceName=/dev/sda1\nBlockDeviceMapping.1.Ebs.VolumeSize=100\n"
        "BlockDeviceMapping.1.Ebs.VolumeType=gp3\n"
        "BlockDeviceMapping.1.Ebs.DeleteOnTermination=true\n"
        "NetworkInterface.1.DeviceIndex=0\nNetworkInterface.1.AssociatePublicIpAddress=true\n"
        "NetworkInterface.1.SubnetId=subnet-1\nNetworkInterface.1.SecurityGroupId.1=sg-c\n"
        "NetworkInterface.1.SecurityGroupId.2=sg-p\n"
        "NetworkInterface.1.DeleteOnTermination=true\n"
        "TagSpecification.1.ResourceType=instance\n");
    ASSERT_SENT(stub, RUN,
                "Tag.7.Key=Name\nTagSpecification.1.Tag.7.Value=llama-train\n"
                "TagSpecification.2.ResourceType=volume\n"
                "TagSpecification.2.Tag.1.Key=gpuprov:project\n");
    CU_ASSERT_FATAL(out && out->instances->len == 2);
    second = array_at(out->instances, 0);
    ASSERT_TEXT(second->identity.attempt, "a1");
    ASSERT_INT(second->identity.rank, 5);
    ASSERT_INT(second->state, INSTANCE_BOOTING);
    ASSERT_INT(second->offer.price_microusd, 7);
}

static void test_a_disk_is_never_smaller_than_asked_or_than_the_image(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");

    launch->stub->identity.disk = GIB(200) + 1;
    create(launch);
    ASSERT_SENT(launch->stub, RUN, "VolumeSize=201\n");
    launch->stub->identity.disk = GIB(10);
    create(launch);
    ASSERT_SENT(launch->stub, RUN, "VolumeSize=75\n");
}

static void test_spot_profile_private_and_a_name_of_ones_own(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");
    struct aws_stub *stub = launch->stub;

    launch->offer.spot = true;
    launch->offer.instance_profile = (char *)"trainer";
    launch->in.private_only = true;
    launch->in.candidate = &stub_cluster(stub, "gpus: T4, max_price: 12.05")->first;
    stub->identity.labels = json_parse("{\"Name\": \"my node\"}", -1, &stub->err);
    create(launch);
    ASSERT_SENT(stub, RUN,
                "InstanceMarketOptions.MarketType=spot\n"
                "InstanceMarketOptions.SpotOptions.SpotInstanceType=one-time\n"
                "InstanceMarketOptions.SpotOptions.InstanceInterruptionBehavior=terminate\n"
                "InstanceMarketOptions.SpotOptions.MaxPrice=12.050000\n");
    ASSERT_SENT(stub, RUN, "IamInstanceProfile.Name=trainer\n");
    ASSERT_SENT(stub, RUN, "AssociatePublicIpAddress=false\n");
    ASSERT_SENT(stub, RUN, "Value=my node\n");
    ASSERT_INT(stub_count(stub, "Value=llama-train\n"), 0);
}

static void reservation_script(struct aws_stub *stub, const char *rest)
{
    stub_reply(stub, "DescribeCapacityReservations",
               stub_printf(stub,
                           "<capacityReservationSet><item><instanceType>p5.48xlarge</instanceType>"
                           "<availabilityZone>us-east-1a</availabilityZone>%s</item>"
                           "</capacityReservationSet>",
                           rest));
}

static void test_reservations(void)
{
    AUTO(launch) launch = launch_new("p5.48xlarge");
    struct aws_stub *stub = launch->stub;

    stub->identity.fabric = true;
    launch->offer.reservation = (char *)"cr-1";
    reservation_script(stub, "<state>scheduled</state>");
    prepare(launch);
    ASSERT_FAILED(stub, ERR_UNAVAILABLE, "reservation cr-1 is scheduled");
    assert_nothing_made(stub);

    reservation_script(stub,
                       "<state>active</state><reservationType>capacity-block</reservationType>");
    create(launch);
    ASSERT_SENT(stub, RUN,
                "CapacityReservationTarget.CapacityReservationId=cr-1\n"
                "InstanceMarketOptions.MarketType=capacity-block\n");
    ASSERT_INT(stub_count(stub, "Placement"), 0);

    reservation_script(stub, "<state>active</state><placementGroupArn>arn:aws:ec2:us-east-1:1:"
                             "placement-group/theirs</placementGroupArn>");
    create(launch);
    ASSERT_SENT(stub, RUN, "Placement.GroupName=theirs\n");
    ASSERT_INT(stub_count(stub, "MarketType"), 0);
}

static void test_a_group_shows_its_fabric_before_there_is_a_placement_group(void)
{
    AUTO(launch) launch = launch_new("p4d.24xlarge");
    struct aws_stub *stub = launch->stub;

    stub->identity.fabric = true;
    stub_reply(stub, "DescribeSecurityGroups",
               GROUPS(PROJECT_GROUP("me")
                          STUB_GROUP("sg-c", "vpc-1", STUB_CLUSTER_TAGS("me"), WANTED_RULES)));
    CU_ASSERT(prepare(launch));
    ASSERT_CONTAINS(stub_actions(stub),
                    "ImportKeyPair CreateTags AuthorizeSecurityGroupEgress CreatePlacementGroup");
    ASSERT_SENT(stub, "CreateTags*=sg-c", "Key=gpuprov:fabric\n");
    ASSERT_SENT(stub, "Egress", "IpProtocol=-1\nIpPermissions.1.Groups.1.GroupId=sg-c\n");
    ASSERT_SENT(stub, "CreatePlacementGroup", "Strategy=cluster\n");
    CU_ASSERT(g_str_has_suffix(prepared(launch, "placement_group"), "-us-east-1a"));

    stub_refuse(stub, "CreateTags", 403, "UnauthorizedOperation", "no");
    CU_ASSERT_FALSE(prepare(launch));
    ASSERT_INT(stub_count(stub, "CreatePlacementGroup"), 0);
}

/* A letter for each interface: plain, efa, or only efa. */
static const char *cards(struct aws_stub *stub)
{
    const char *text = "";

    for (int n = 1; stub_count(stub, stub_printf(stub, "NetworkInterface.%d.SubnetId", n)); n++) {
        bool efa = stub_count(stub, stub_printf(stub, "Interface.%d.InterfaceType=efa\n", n));
        bool only = stub_count(stub, stub_printf(stub, "Interface.%d.InterfaceType=efa-only\n", n));

        text = stub_printf(stub, "%s%c", text, efa ? 'e' : only ? 'o' : 'p');
    }
    return text;
}

static void test_efa_interfaces(void)
{
    static const char *const cases[][2] = {
        { "g6.8xlarge", "e" },
        { "p4d.24xlarge", "eooo" },
        { "p5.48xlarge", "eoooeoooeoooeoooeoooeoooeoooeooo" },
        { "p6-b300.48xlarge", "poooooooooooooooo" },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        AUTO(launch) launch = launch_new(cases[i][0]);
        struct aws_stub *stub = launch->stub;
        bool several = cases[i][1][1];

        stub->identity.fabric = true;
        create(launch);
        ASSERT_TEXT(cards(stub), cases[i][1]);
        ASSERT_SENT(stub, RUN, "Placement.GroupName=gpuprov-llama-train-");
        ASSERT_INT(stub_count(stub, "4.DeviceIndex=1\nNetworkInterface.4.NetworkCardIndex=3"),
                   several);
        ASSERT_INT(stub_count(stub, "AssociatePublicIpAddress"), !several);
        ASSERT_INT(stub_count(stub, "gpuprov:address"), several);
        launch->in.private_only = true;
        create(launch);
        ASSERT_INT(stub_count(stub, "gpuprov:address"), 0);
    }
}

static void test_refusals_of_a_create(void)
{
    static const struct {
        long status;
        const char *code;
        enum error_kind kind;
    } cases[] = {
        { 500, "InsufficientInstanceCapacity", ERR_CAPACITY },
        { 500, "InsufficientCapacity", ERR_CAPACITY },
        { 400, "InsufficientFreeAddressesInSubnet", ERR_CAPACITY },
        { 400, "SpotMaxPriceTooLow", ERR_CAPACITY },
        { 400, "ReservationCapacityExceeded", ERR_CAPACITY },
        { 400, "VcpuLimitExceeded", ERR_QUOTA },
        { 400, "MaxSpotInstanceCountExceeded", ERR_QUOTA },
        { 400, "Unsupported", ERR_UNAVAILABLE },
        { 400, "InvalidAMIID.NotFound", ERR_UNAVAILABLE },
        { 401, "OptInRequired", ERR_UNAVAILABLE },
        { 400, "RequestExpired", ERR_CREDENTIALS },
        { 400, "InvalidParameterValue", ERR_INVALID },
        { 400, "IdempotentParameterMismatch", ERR_OUTCOME_UNKNOWN },
        { 500, "InternalError", ERR_OUTCOME_UNKNOWN },
        { 503, "Unavailable", ERR_OUTCOME_UNKNOWN },
    };
    AUTO(launch) launch = launch_new("g4dn.xlarge");

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        stub_refuse(launch->stub, RUN, cases[i].status, cases[i].code, "Why");
        create(launch);
        ASSERT_FAILED(launch->stub, cases[i].kind,
                      stub_printf(launch->stub, "RunInstances: Why (%s)", cases[i].code));
        ASSERT_INT(stub_count(launch->stub, RUN), 1);
    }
}

static void test_a_create_in_doubt_is_never_sent_again(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");
    struct aws_stub *stub = launch->stub;

    for (int i = 0; i < 3; i++) {
        if (i == 0)
            stub_fault(stub, RUN, ERR_TRANSIENT);
        else if (i == 1)
            stub_raw(stub, RUN, 200, "<RunInstancesResponse><instancesSet>");
        else
            stub_reply(stub, RUN,
                       "<instancesSet><item><instanceId>i-a</instanceId></item></instancesSet>");
        create(launch);
        ASSERT_FAILED(stub, ERR_OUTCOME_UNKNOWN, "RunInstances");
        ASSERT_INT(stub_count(stub, RUN), 1);
    }
}

static void test_a_definite_refusal_that_passes_is_sent_again(void)
{
    static const struct {
        long status;
        const char *code, *message;
        enum error_kind in_the_end;
    } cases[] = {
        { 503, "RequestLimitExceeded", "Request limit exceeded.", ERR_THROTTLED },
        { 400, "InvalidGroup.NotFound", "sg-c does not exist", ERR_UNAVAILABLE },
        { 400, "InvalidKeyPair.NotFound", "k does not exist", ERR_UNAVAILABLE },
        { 400, "InvalidPlacementGroup.Unknown", "p is unknown", ERR_UNAVAILABLE },
        { 400, "InvalidParameterValue", "Invalid IAM Instance Profile name", ERR_INVALID },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        AUTO(launch) launch = launch_new("g4dn.xlarge");

        stub_refuse(launch->stub, RUN, cases[i].status, cases[i].code, cases[i].message);
        stub_times(launch->stub, 7);
        CU_ASSERT_PTR_NOT_NULL(create(launch));
        ASSERT_INT(stub_count(launch->stub, "ClientToken=token-1\n"), 8);
        stub_refuse(launch->stub, RUN, cases[i].status, cases[i].code, cases[i].message);
        create(launch);
        ASSERT_FAILED(launch->stub, cases[i].in_the_end, cases[i].message);
    }
}

/* clang-format off */
#define NODE_TAGS(rank) "<tagSet>" STUB_CLUSTER_TAGS("me") STUB_TAG("gpuprov:attempt", "a1")       \
    STUB_TAG("gpuprov:rank", rank) STUB_TAG("gpuprov:address", "elastic") "</tagSet>"
#define NODE(index, state, rest) "<item><instanceId>i-" index "</instanceId><instanceState><name>" \
    state "</name></instanceState><amiLaunchIndex>" index "</amiLaunchIndex><networkInterfaceSet>" \
    "<item><networkInterfaceId>eni-efa</networkInterfaceId><attachment><deviceIndex>1"             \
    "</deviceIndex><networkCardIndex>1</networkCardIndex></attachment></item>"                     \
    "<item><networkInterfaceId>eni-" index "</networkInterfaceId><attachment><deviceIndex>0"       \
    "</deviceIndex></attachment></item></networkInterfaceSet>" rest NODE_TAGS("0") "</item>"
#define ADDRESS(id, rank, rest) "<item><allocationId>" id "</allocationId>" rest NODE_TAGS(rank)   \
    "</item>"

static const char efa_nodes[] = "<reservationSet><item><instancesSet>"
    NODE("0", "running", "") NODE("1", "running", "") NODE("2", "running", "")
    NODE("3", "running", "<ipAddress>192.0.2.3</ipAddress>") NODE("4", "pending", "")
    "</instancesSet></item></reservationSet>";
static const char efa_addresses[] = "<addressesSet>"
    ADDRESS("eipalloc-spare", "0", "") ADDRESS("eipalloc-2", "2", "<instanceId>i-2</instanceId>")
    ADDRESS("eipalloc-moved", "1", "<associationId>eipassoc-1</associationId>") "</addressesSet>";
/* clang-format on */

static void test_finish_reuses_an_address_before_it_allocates(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    struct instance target = { .id = (char *)"i-0" };
    struct cloud_input input = { .targets = stub_array(stub, &target, NULL) };
    const struct cloud_output *out;

    stub_reply(stub, "Action=DescribeInstances", efa_nodes);
    out = stub_call(stub, CLOUD_LIST, (struct cloud_input){ 0 });
    CU_ASSERT_FATAL(out && out->instances->len == 5);
    EACH(const struct instance, instance, out->instances)
        ASSERT_INT(instance->unfinished, instance_index < 3);

    stub_reply(stub, "DescribeAddresses", efa_addresses);
    stub_reply(stub, "AllocateAddress", "<allocationId>eipalloc-new</allocationId>");
    stub_reply(stub, "AssociateAddress", "<associationId>eipassoc-2</associationId>");
    CU_ASSERT_PTR_NOT_NULL(stub_call(stub, CLOUD_FINISH, input));
    ASSERT_TEXT(stub_actions(stub), "DescribeInstances DescribeAddresses AssociateAddress "
                                    "AllocateAddress AssociateAddress");
    ASSERT_SENT(stub, "=eipalloc-spare", "NetworkInterfaceId=eni-0\nAllowReassociation=false\n");
    ASSERT_SENT(stub, "=eipalloc-new", "NetworkInterfaceId=eni-1\n");
    ASSERT_SENT(stub, "AllocateAddress", "Key=gpuprov:rank\nTagSpecification.1.Tag.5.Value=1\n");

    stub_fault(stub, "AllocateAddress", ERR_TRANSIENT);
    stub_call(stub, CLOUD_FINISH, input);
    ASSERT_FAILED(stub, ERR_TRANSIENT, "AllocateAddress");
    ASSERT_INT(stub_count(stub, "AllocateAddress"), 1);
    stub_refuse(stub, "AllocateAddress", 400, "AddressLimitExceeded", "Too many");
    stub_call(stub, CLOUD_FINISH, input);
    ASSERT_FAILED(stub, ERR_QUOTA, "Too many");
}

static void test_volumes_are_attached_and_mounted_and_fix_the_zone(void)
{
    AUTO(launch) launch = launch_new("g4dn.xlarge");
    struct aws_stub *stub = launch->stub;
    const struct candidate *candidate =
        &stub_cluster(stub,
                      "instance_type: g4dn.xlarge, volumes: {vol-0000000a: /a, vol-0000000b: /b}")
             ->first;
    struct instance target = { (char *)"i-a" };
    const struct cloud_output *out;
    g_autofree char *script = NULL;
    gsize length;

    stub_reply(
        stub, "DescribeInstanceTypeOfferings",
        "<instanceTypeOfferingSet><item><instanceType>g4dn.xlarge</instanceType><location>"
        "us-east-1a</location></item><item><instanceType>g4dn.xlarge</instanceType><location>"
        "us-east-1b</location></item></instanceTypeOfferingSet>");
    stub_raw(stub, "GetProducts", 200, "{}");
    stub_reply(
        stub, "DescribeVolumes",
        "<volumeSet><item><availabilityZone>us-east-1b</availabilityZone></item></volumeSet>");
    out = stub_call(stub, CLOUD_OFFERS, (struct cloud_input){ .candidate = candidate });
    ASSERT_INT(out->offers->len, 1);
    ASSERT_TEXT(((struct offer *)out->offers->pdata[0])->zone, "us-east-1b");

    launch->in.candidate = candidate;
    launch->offer.volumes = candidate->volumes;
    CU_ASSERT(create(launch) != NULL);
    ASSERT_SENT(stub, RUN, "Value=vol-0000000a vol-0000000b");
    script = g_strdup(strstr(stub_request(stub, RUN), "UserData=") + strlen("UserData="));
    g_base64_decode_inplace(g_strdelimit(script, "\n", '\0'), &length);
    script[length] = '\0';
    ASSERT_CONTAINS(script, "Amazon_Elastic_Block_Store_vol0000000b' '/b'");

    stub_reply(
        stub, "DescribeInstances",
        "<reservationSet><item><instancesSet><item><instanceId>i-a</instanceId><instanceState>"
        "<name>running</name></instanceState><blockDeviceMapping><item><ebs><volumeId>"
        "vol-0000000a</volumeId></ebs></item></blockDeviceMapping><tagSet>" STUB_TAG(
            "gpuprov:volumes",
            "vol-0000000a vol-0000000b") "</tagSet></item></instancesSet></item></reservationSet>");
    stub_reply(stub, "AttachVolume", "<status>attaching</status>");
    CU_ASSERT(stub_call(stub, CLOUD_FINISH,
                        (struct cloud_input){ .targets = stub_array(stub, &target, NULL) }) !=
              NULL);
    ASSERT_TEXT(stub_actions(stub), "DescribeInstances AttachVolume");
    ASSERT_SENT(stub, "AttachVolume", "VolumeId=vol-0000000b\nInstanceId=i-a\nDevice=/dev/sdg");
}

static void test_offers_need_no_machine_or_region(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    AUTO(future) call = NULL;

    stub_reply(stub, "DescribeInstanceTypeOfferings",
               "<instanceTypeOfferingSet><item><instanceType>p5.48xlarge</instanceType><location>"
               "us-east-1a</location></item></instanceTypeOfferingSet>");
    stub_raw(stub, "GetProducts", 200, "{}");
    call =
        cloud_start(stub->provider, CLOUD_OFFERS,
                    &(struct cloud_input){ .candidate = &stub_cluster(stub, "nodes: 1")->first });
    CU_ASSERT_FATAL(future_wait(call, &stub->err));
    ASSERT_INT(((struct cloud_output *)future_value(call))->offers->len, 1);
}

static void test_stop(void)
{
    AUTO(aws_stub) stub = aws_stub_new(NULL);
    struct instance target = { (char *)"i-a" };

    stub_reply(stub, "StopInstances", "<instancesSet/>");
    CU_ASSERT(stub_call(stub, CLOUD_STOP,
                        (struct cloud_input){ .targets = stub_array(stub, &target, NULL) }) !=
              NULL);
    ASSERT_SENT(stub, "StopInstances", "InstanceId.1=i-a");
}

const struct test tests[] = {
    { TEST(test_volumes_are_attached_and_mounted_and_fix_the_zone) },
    { TEST(test_offers_need_no_machine_or_region) },
    { TEST(test_stop) },
    { TEST(test_prepare_in_an_empty_account) },
    { TEST(test_names_tell_identities_and_keys_apart) },
    { TEST(test_prepare_reuses_what_was_adopted_and_nothing_else) },
    { TEST(test_a_group_in_another_vpc_is_not_used) },
    { TEST(test_a_hand_edited_firewall_is_put_back) },
    { TEST(test_a_rule_that_is_there_does_not_keep_out_the_rest) },
    { TEST(test_a_duplicate_is_looked_up) },
    { TEST(test_what_rules_an_offer_out_comes_before_anything_is_made) },
    { TEST(test_a_key_that_ec2_does_not_take) },
    { TEST(test_the_second_choice_of_image_brings_its_user_and_has_no_efa) },
    { TEST(test_only_an_image_that_the_user_never_named_is_replaced) },
    { TEST(test_create) },
    { TEST(test_a_disk_is_never_smaller_than_asked_or_than_the_image) },
    { TEST(test_spot_profile_private_and_a_name_of_ones_own) },
    { TEST(test_reservations) },
    { TEST(test_a_group_shows_its_fabric_before_there_is_a_placement_group) },
    { TEST(test_efa_interfaces) },
    { TEST(test_refusals_of_a_create) },
    { TEST(test_a_create_in_doubt_is_never_sent_again) },
    { TEST(test_a_definite_refusal_that_passes_is_sent_again) },
    { TEST(test_finish_reuses_an_address_before_it_allocates) },
    { 0 },
};
